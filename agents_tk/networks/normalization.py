"""Running statistics of observations and of returns."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from agents_tk.returns import accumulated_rewards
from agents_tk.tensors import weighted_mean
from agents_tk.types import Nest, Tensor

CLIP = 10.0
EPSILON = 1e-8


class ObservationNormalizer(keras.layers.Layer):
    """Standardises chosen leaves of an observation, and passes the others through unchanged.

    `keras.layers.Normalization` computes from a snapshot of its weights, which a trace would
    freeze. This layer reads its variables on every call.

    Args:
        shapes: For each leaf in flattening order, its shape, or None to leave it alone.
    """

    def __init__(self, shapes: Sequence[tuple[int, ...] | None], **kwargs: Any) -> None:
        super().__init__(dtype="float32", autocast=False, **kwargs)
        self.positions = [index for index, shape in enumerate(shapes) if shape is not None]
        kept = [shape for shape in shapes if shape is not None]
        self.count = self.add_weight((), "zeros", trainable=False, name="count")
        self.means = [self.add_weight(s, "zeros", trainable=False, name="mean") for s in kept]
        self.variances = [
            self.add_weight(s, "ones", trainable=False, name="variance") for s in kept
        ]
        self.built = True

    def call(self, observation: Nest) -> Nest:
        leaves = tf.nest.flatten(observation)
        for index, mean, variance in zip(self.positions, self.means, self.variances, strict=True):
            scaled = (tf.cast(leaves[index], tf.float32) - mean) * tf.math.rsqrt(variance + EPSILON)
            leaves[index] = tf.clip_by_value(scaled, -CLIP, CLIP)
        return tf.nest.pack_sequence_as(observation, leaves)

    def undo(self, observation: Nest) -> Nest:
        """Returns standardised leaves to the env's units."""
        leaves = tf.nest.flatten(observation)
        for index, mean, variance in zip(self.positions, self.means, self.variances, strict=True):
            leaves[index] = leaves[index] * tf.sqrt(variance + EPSILON) + mean
        return tf.nest.pack_sequence_as(observation, leaves)

    def update(self, observation: Nest, weights: Tensor) -> None:
        """Merges in the `[N]` rows whose weight is 1 (Chan, Golub and LeVeque 1979)."""
        leaves = tf.nest.flatten(observation)
        rows = tf.reduce_sum(weights)
        share = tf.math.divide_no_nan(rows, self.count + rows)
        for index, mean, variance in zip(self.positions, self.means, self.variances, strict=True):
            values = tf.cast(leaves[index], tf.float32)
            fractions = tf.math.divide_no_nan(weights, rows)[(..., *[None] * len(mean.shape))]
            # Measuring from one of the rows keeps a constant feature's mean exact.
            batch_mean = values[0] + tf.reduce_sum(fractions * (values - values[0]), axis=0)
            batch_variance = tf.reduce_sum(fractions * tf.square(values - batch_mean), axis=0)
            shift = batch_mean - mean
            spread = (1 - share) * (variance + share * tf.square(shift)) + share * batch_variance
            variance.assign(spread)
            mean.assign_add(share * shift)
        self.count.assign_add(rows)


class RewardScaler(keras.layers.Layer):
    """Divides rewards by the running root mean square of their discounted sum.

    The root mean square, unlike the standard deviation, is not 0 for a constant return.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.count = self.add_weight((), "zeros", trainable=False, name="count")
        self.mean_square = self.add_weight((), "zeros", trainable=False, name="mean_square")
        # The envs' mean stands in for each env's own sum, so the weights suit any number of envs.
        self.open_sum = self.add_weight((), "zeros", trainable=False, name="open_sum")
        self.built = True

    def call(self, rewards: Tensor) -> Tensor:
        return rewards * tf.math.rsqrt(self.mean_square + EPSILON**2)

    def update(self, rewards: Tensor, ended: Tensor, weights: Tensor, discount: Tensor) -> None:
        """Merges in the rows of a `[T, B]` rollout whose weight is 1."""
        start = tf.zeros_like(rewards[0]) + self.open_sum
        open_sums, sums = accumulated_rewards(start, rewards, ended, discount)
        rows = tf.reduce_sum(weights)
        share = tf.math.divide_no_nan(rows, self.count + rows)
        batch_mean_square = weighted_mean(tf.square(sums), weights)
        self.mean_square.assign_add(share * (batch_mean_square - self.mean_square))
        self.open_sum.assign(tf.reduce_mean(open_sums))
        self.count.assign_add(rows)
