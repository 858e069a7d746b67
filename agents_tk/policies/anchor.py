"""Keeping what a policy has learnt from others while its critic is still untrained.

The first advantages and action values are noise, and would undo a clone. So the loss gains the KL
from the clone, with a weight that fades as the critic learns (Schmitt et al. 2018).
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from agents_tk.core.tensors import merge_axes, weighted_mean
from agents_tk.core.types import Nest, Tensor, TimeStep
from agents_tk.maths.distributions import Joint

# With no floor, a teacher that never varies would be infinitely likely, and gradients explode.
LEAST_LOG_STD = -3.0
FIRST_WEIGHT, LAST_WEIGHT = 30.0, 0.1


@dataclasses.dataclass(frozen=True, eq=False)
class Anchor:
    """Marks a policy that has been cloned or distilled.

    Attributes:
        start: The agent's env steps when it went on with RL, or None if it has yet to.
        weights: The policy's weights at that time, until they are no longer needed.
    """

    start: int | None = None
    weights: Sequence[np.ndarray] = ()

    def at(self, policy: keras.Layer, env_steps: int, span: int) -> "Anchor":
        """Returns what it is once training starts from here, with a pull that lasts for `span`."""
        if self.start is None:
            return Anchor(env_steps, list(map(np.array, policy.get_weights())))
        return Anchor(self.start) if self.weights and env_steps >= self.start + span else self

    def loss(self, policy: Any, progress: Tensor, *sequences: Any) -> Tensor:
        """Takes how much of the span has passed, and then the arguments of `_divergence`."""
        weight = FIRST_WEIGHT * (LAST_WEIGHT / FIRST_WEIGHT) ** tf.minimum(progress, 1.0)
        return tf.where(progress < 1, weight, 0.0) * self._divergence(policy, *sequences)

    def _divergence(
        self, policy: Any, steps: TimeStep, state: Nest, actions: Nest, weights: Tensor
    ) -> Tensor:
        """Takes `[T, B]` steps, the memory before them, their actions and `[T * B]` weights."""

        def distribution() -> Joint:
            features, _ = policy.unroll(steps, state, actions=actions)
            return distribution_of(policy, features, *merge_axes((steps.action_mask, actions)))

        with tf.init_scope():  # So that they are no constants of the compiled program.
            values = list(map(tf.constant, self.weights))
        with keras.StatelessScope(list(zip(policy.weights, values, strict=True))):
            clone = distribution()
        return weighted_mean(clone.divergence(distribution()), weights)


def distribution_of(policy: Any, features: Nest, action_mask: Nest, action: Nest) -> Joint:
    """Returns what any kind of policy would do. `action` is the one that it is shown."""
    outputs, log_std = policy.action_parameters(features, action_mask, action)
    log_std = None if log_std is None else tf.maximum(log_std, LEAST_LOG_STD)
    return policy.action_layout.distribution(outputs, log_std, action_mask)
