"""Rewards for exploring, from tables of what has been seen. No policy holds them."""

import abc
import math
from collections.abc import Collection
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from agents_tk.core.randomness import hash_rows
from agents_tk.core.specs import EnvSpec
from agents_tk.core.tensors import flatten_rows, merge_axes
from agents_tk.core.types import Nest, Tensor, Transition
from agents_tk.networks.encoder import holds_pixels, scale_pixels
from agents_tk.networks.images import find_layout
from agents_tk.settings.shared import AgentSettings

SLOTS = 2**17
OUTCOMES = 8
# A continuous action counts by which of this many equal parts of its range it is in.
ACTION_PARTS = 4


class IntrinsicReward(keras.layers.Layer, abc.ABC):
    """Tells states apart by their integers, and by which side of random planes the rest lies on.

    The second part is SimHash (Tang et al. 2017).
    """

    table_shape: tuple[int, ...]

    def __init__(self, spec: EnvSpec, settings: AgentSettings, seed: int, **kwargs: Any) -> None:
        super().__init__(dtype="float32", autocast=False, **kwargs)
        self.spec, self._layout = spec, settings.image_layout
        leaves = tf.nest.flatten(spec.observation)
        self._is_exact = [x.dtype.kind != "f" and not find_layout(x, self._layout) for x in leaves]
        sizes = np.array([math.prod(leaf.shape) for leaf in leaves])
        # The last row moves the planes off the origin, without which they would see only angles.
        shape = int(sizes[~np.array(self._is_exact)].sum()) + 1, settings.hash_bits
        draw = keras.initializers.RandomNormal(stddev=1.0, seed=seed % 2**31)
        self.planes = self.add_weight(shape, draw, trainable=False, name="planes")
        self.table = self.add_weight(self.table_shape, "zeros", trainable=False, name="table")
        self.built = True

    def bonus(self, data: Transition, normalizer: keras.Layer, weights: Tensor) -> Tensor:
        """Records a rollout's `[T * B]` rows, and returns their bonuses."""
        observations = merge_axes((data.step.observation, data.next_step.observation))
        before, after = (self.code(x, normalizer(x), normalizer.positions) for x in observations)
        parts = [
            tf.clip_by_value((x + 1) / 2 * ACTION_PARTS, 0, ACTION_PARTS - 1)
            if x.dtype.is_floating
            else x
            for x in tf.nest.flatten(merge_axes(data.action))
        ]
        action = tf.concat([flatten_rows(tf.cast(x, tf.int32)) for x in parts], 1)
        return self.record(before, action, after, weights)

    def code(self, observation: Nest, standardized: Nest, places: Collection[int] = ()) -> Tensor:
        """Returns `[N, K]` integers, which are equal for observations that count as one state.

        `places` are those of the leaves that the statistics have standardised.
        """
        exact, rest = [], []
        leaves = map(tf.nest.flatten, (self.spec.observation, observation, standardized))
        for place, (leaf, raw, value) in enumerate(zip(*leaves, strict=True)):
            if self._is_exact[place]:
                exact.append(flatten_rows(tf.cast(raw, tf.int32)))
                continue
            value = tf.cast(value, tf.float32)
            if holds_pixels(leaf, self._layout) and place not in places:
                value = scale_pixels(leaf, value)
            rest.append(flatten_rows(value))
        if rest:
            heights = tf.concat(rest, 1) @ self.planes[:-1] + self.planes[-1]
            exact.append(tf.cast(heights > 0, tf.int32))
        return tf.concat(exact, 1)

    @abc.abstractmethod
    def record(self, before: Tensor, action: Tensor, after: Tensor, weights: Tensor) -> Tensor:
        """Adds the `[N]` steps whose weight is 1 to the table, and returns each one's reward.

        The first three arguments are codes.
        """

    def _add(self, places: Tensor, weights: Tensor) -> Tensor:
        table = tf.tensor_scatter_nd_add(self.table.value, places, weights)
        self.table.assign(table)
        return table


class VisitCounts(IntrinsicReward):
    """Pays 1 / √n for reaching a state that has now been reached n times."""

    table_shape = (SLOTS,)

    def record(self, before: Tensor, action: Tensor, after: Tensor, weights: Tensor) -> Tensor:
        slots = hash_rows(after, SLOTS)
        counts = tf.gather(self._add(slots[:, None], weights), slots)
        return weights * tf.math.rsqrt(tf.maximum(counts, 1.0))


class EntropyReduction(IntrinsicReward):
    """Pays the fall in the entropy of where a state and an action are expected to lead.

    The expectation is the tally of their outcomes so far, on top of one outcome's worth of doubt.
    An outcome that stays random lowers nothing, and so pays nothing in the long run.
    """

    table_shape = (SLOTS, OUTCOMES)

    def record(self, before: Tensor, action: Tensor, after: Tensor, weights: Tensor) -> Tensor:
        slots = hash_rows(tf.concat([before, action], 1), SLOTS)
        old = tf.gather(self.table.value, slots)
        places = tf.stack([slots, hash_rows(after, OUTCOMES)], 1)
        new = tf.gather(self._add(places, weights), slots)
        # Equal steps of one rollout share the fall that they have caused together.
        steps = tf.maximum(tf.reduce_sum(new - old, 1), 1.0)
        return weights * (_entropy(old) - _entropy(new)) / steps


KINDS: dict[str, type[IntrinsicReward]] = {
    "counts": VisitCounts,
    "entropy_reduction": EntropyReduction,
}


def _entropy(tallies: Tensor) -> Tensor:
    chances = (tallies + 1 / OUTCOMES) / (tf.reduce_sum(tallies, 1, keepdims=True) + 1)
    return -tf.reduce_sum(chances * tf.math.log(chances), 1)
