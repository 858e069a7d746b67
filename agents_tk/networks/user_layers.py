"""Taking in the Keras models that users bring."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from agents_tk.core.tensors import map_nest
from agents_tk.core.types import Nest, Tensor
from agents_tk.networks.inspection import avoid_cudnn, build_declared, own_metrics
from exporters.formats.arrays import squeezed
from exporters.runtime.internals import all_layers


def require_layer(name: str, layer: Any) -> Any:
    """Accepts a user's Keras model or layer, or None."""
    if layer is None:
        return None
    if not isinstance(layer, keras.Layer):
        raise TypeError(f"`{name}` must be a Keras model or layer. Received: {layer!r}")
    if any(getattr(inner, "stateful", False) for inner in all_layers(layer)):
        raise ValueError(
            f"`{name}` has a stateful layer, whose state no export could carry. "
            'For a memory that lasts between steps, set `recurrent="gru"` or `"lstm"`.'
        )
    avoid_cudnn(layer)
    build_declared(layer)
    return layer


def call_layer(name: str, layer: keras.Layer, inputs: Nest, training: bool) -> Any:
    """Calls a user's layer, and adds to any error what the layer was given.

    Its metrics count only in training, since acting must change nothing.
    """
    muted = [] if training else own_metrics(layer)
    for metric in muted:
        vars(metric)["update_state"] = lambda *_, **__: None
    try:
        return layer(inputs, training=training)
    except (ValueError, TypeError, tf.errors.OpError) as error:
        given = map_nest(lambda x: f"{x.dtype.name}{['batch', *x.shape[1:]]}", inputs)
        error.add_note(f"`{name}` must accept {given}.".replace("'", "").replace('"', ""))
        raise
    finally:
        for metric in muted:
            vars(metric).pop("update_state", None)


def require_apart(layers: Mapping[str, Any]) -> None:
    """Refuses models that share a layer, since each is saved on its own."""
    named = dict(layers)
    for name, value in layers.items():
        if isinstance(value, list | tuple):
            named |= {f"{name}[{index}]": member for index, member in enumerate(value)}
    parts = {name: set(all_layers(x)) for name, x in named.items() if isinstance(x, keras.Layer)}
    for one, other in itertools.combinations(parts, 2):
        if parts[one] & parts[other]:
            raise ValueError(
                f"`{one}` and `{other}` share a layer, which a saved agent could not restore. "
                "Give each its own layers, and put what they have in common in `encoder` alone."
            )


def require_outputs(name: str, result: Any, meaning: str, *sizes: tuple[int, ...]) -> list[Tensor]:
    """Returns a model's outputs as float32, in the `sizes` that they must have after the batch.

    Axes of size 1 may be there or not.
    """
    outputs = tf.nest.flatten(result)
    shapes = [tuple(x.shape[1:]) for x in outputs]
    if isinstance(result, dict) or list(map(squeezed, shapes)) != list(map(squeezed, sizes)):
        wanted = " and ".join(f"(batch, {', '.join(map(str, squeezed(s) or [1]))})" for s in sizes)
        raise ValueError(
            f"`{name}` must return {meaning}, of shape {wanted}. Received: a "
            f"{type(result).__name__} with shapes {shapes} after the batch"
        )
    pairs = zip(outputs, sizes, strict=True)
    return [tf.reshape(tf.cast(output, tf.float32), (-1, *size)) for output, size in pairs]


def penalties(model: keras.Layer, besides: Sequence[keras.Layer] = ()) -> Tensor:
    """Sums the losses of regularisers, and those that the layers added in their last call.

    `besides` are layers of the model, or of its policy, to leave out.
    """
    layers = [model]
    if besides:
        layers = [x for y in model.layers for x in (y.layers if y is model.policy else [y])]
    terms = [term for layer in layers if layer not in besides for term in layer.losses]
    return sum((tf.cast(tf.reduce_sum(term), tf.float32) for term in terms), tf.constant(0.0))
