"""What a trace of the user's networks shows: which inputs they scale, and how their outputs end."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from agents_tk.core.tensors import ancestors
from agents_tk.core.types import Tensor
from agents_tk.networks.stored import is_loading
from exporters.runtime.internals import all_layers

# These read their input in the env's own units, unless a learned layer has come between.
_PREPROCESSING = (
    layers.Normalization,
    layers.Rescaling,
    layers.Discretization,
    layers.Masking,
    layers.Embedding,
    layers.CategoryEncoding,
)
_LEARNED_OPS = {"MatMul", "BatchMatMulV2", "Einsum", "Conv2D", "Conv3D", "DepthwiseConv2dNative"}
_SHAPE_OPS = {"Shape", "Size", "ZerosLike", "OnesLike"}
_FORWARDING_OPS = {"Identity", "Reshape", "Cast", "Squeeze", "ExpandDims", "ConcatV2", "Pack"}
_ARITHMETIC_OPS = {"Mul", "AddV2", "Sub", "RealDiv"}

Reading = tuple[keras.Layer, Tensor]


@contextlib.contextmanager
def recording_raw_readers(model: keras.Layer) -> Iterator[list[Reading]]:
    """Lists the tensors that layers want unstandardised, as they are called in the block.

    Besides Keras's preprocessing, those are the arguments that a layer names in `raw_arguments`.
    """
    readings: list[Reading] = []

    def recorded(layer: keras.Layer, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def recording(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(call).bind(*args, **kwargs).arguments
            names = getattr(layer, "raw_arguments", list(given)[:1])
            readings.extend((layer, given[name]) for name in names if name in given)
            return call(*args, **kwargs)

        return recording

    readers = [
        x for x in all_layers(model) if isinstance(x, _PREPROCESSING) or hasattr(x, "raw_arguments")
    ]
    for layer in readers:
        vars(layer)["call"] = recorded(layer, layer.call)
    try:
        yield readings
    finally:
        for layer in readers:
            del vars(layer)["call"]


def raw_leaves(readings: list[Reading], leaves: Sequence[Tensor]) -> dict[int, Callable[[], bool]]:
    """Returns the places of the leaves that were read, as `leave_raw` takes them."""
    readers: dict[int, list[keras.Layer]] = {}
    for layer, tensor in readings:
        if tf.is_symbolic_tensor(tensor):
            is_preprocessing = isinstance(layer, _PREPROCESSING)
            found = ancestors([tensor], _SHAPE_OPS | (_LEARNED_OPS if is_preprocessing else set()))
            for place, leaf in enumerate(leaves):
                if leaf.op in found:
                    readers.setdefault(place, []).append(layer)
    return {place: functools.partial(_any_in_use, x) for place, x in readers.items()}


def is_adapted(layer: keras.Layer) -> bool:
    """Whether it is a `Normalization` that has been given statistics."""
    if not isinstance(layer, layers.Normalization):
        return False
    if not layer.built:
        return layer.input_mean is not None
    with tf.init_scope():
        return bool(np.any(np.asarray(layer.mean) != 0) or np.any(np.asarray(layer.variance) != 1))


def refuse_activation(
    name: str, output: Tensor, op_types: Collection[str], because: str, or_scaled: bool = True
) -> None:
    """Raises if a traced output of a new agent is one of these activations, perhaps scaled."""
    if tf.is_symbolic_tensor(output) and not is_loading():
        for found in sorted(_last_ops(output.op, or_scaled) & set(op_types)):
            raise ValueError(
                f"`{name}` ends in {found.lower()}, but {because}. Remove that activation, and any "
                "scaling after it, so that the last layer is linear."
            )


def _any_in_use(readers: list[keras.Layer]) -> bool:
    """A `Normalization` that was never adapted does nothing, and so leaves the work to us."""
    return any(is_adapted(x) or not isinstance(x, layers.Normalization) for x in readers)


def _last_ops(operation: tf.Operation, or_scaled: bool) -> set[str]:
    """Looks through reshaping, and perhaps through arithmetic with constants."""
    if operation.type not in _FORWARDING_OPS | (_ARITHMETIC_OPS if or_scaled else set()):
        return {operation.type}
    varying = [x for x in operation.inputs if x.dtype.is_floating and _is_batch(x)]
    if operation.type in _ARITHMETIC_OPS and len(varying) > 1:
        return set()
    return {found for tensor in varying for found in _last_ops(tensor.op, or_scaled)}


def _is_batch(tensor: Tensor) -> bool:
    return bool(tensor.shape.rank) and tensor.shape[0] is None
