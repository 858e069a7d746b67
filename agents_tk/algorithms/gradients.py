"""Finding gradients, and applying them. Between the two, replicas may average them."""

from typing import Any, TypeAlias

import keras
import tensorflow as tf

from agents_tk.core.types import Tensor
from exporters.runtime.internals import optimized_variables

# Groups that are clipped apart, by the places of their variables among the agent's trainable ones.
Gradients: TypeAlias = dict[tuple[int, ...], list[Tensor]]


def places(agent: Any, *layers: keras.Layer) -> tuple[int, ...]:
    """Returns the key of the group that the layers make."""
    place = {id(variable): index for index, variable in enumerate(agent.trainable_variables)}
    return tuple(place[id(x)] for layer in layers for x in layer.trainable_variables)


def differentiate(
    agent: Any, tape: tf.GradientTape, loss: Tensor, *layers: keras.Layer
) -> Gradients:
    """Returns the gradients of the layers' trainable variables, as one group."""
    gradients = tape.gradient(
        loss,
        [variable.value for layer in layers for variable in layer.trainable_variables],
        agent.optimizer.scale_loss(tf.constant(1.0)),
        unconnected_gradients=tf.UnconnectedGradients.ZERO,
    )
    # An Embedding's gradient is sparse, and its repeated rows would distort the norm.
    return {places(agent, *layers): [tf.convert_to_tensor(gradient) for gradient in gradients]}


def apply(agent: Any, groups: Gradients) -> None:
    """Takes one step of the optimizer, which leaves alone any variable without a gradient."""
    optimizer, variables, pairs = agent.optimizer, agent.trainable_variables, []
    for key, gradients in groups.items():
        if key and (largest := agent.coefficients["max_gradient_norm"]) is not None:
            gradients, _ = tf.clip_by_global_norm(gradients, optimizer.scale_loss(largest))
        # Keras refuses a mix of tensors from inside and outside a loop.
        pairs += [
            (tf.identity(x), variables[place]) for x, place in zip(gradients, key, strict=True)
        ]
    members = getattr(optimizer, "optimizers", ())
    if not members or len(pairs) == len(variables):
        if pairs:
            optimizer.apply_gradients(pairs)
        return
    # A MultiOptimizer wants every gradient, and has no public way to say whose each is.
    for member in members:
        owned = set(map(id, optimized_variables(member)))
        if own := [pair for pair in pairs if id(pair[1]) in owned]:
            member.apply_gradients(own)
    optimizer.iterations.assign_add(1)
