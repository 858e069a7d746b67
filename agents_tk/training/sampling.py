"""A few steps, drawn evenly from all of an execution's rollouts, which never leave its program.

The steps that an execution ends at would not do: episodes of a fixed length may always be at the
same point there.
"""

import math
from typing import NamedTuple

import tensorflow as tf

from agents_tk.core.randomness import derive, integers, uniform
from agents_tk.core.specs import EnvSpec
from agents_tk.core.tensors import map_nest, merge_axes, select, take_rows
from agents_tk.core.types import Nest, Seed, Tensor, Transition

_FEWEST_ROWS, _MOST_ROWS, _MOST_VALUES = 8, 128, 2**13
_STREAM = 0x5A4D


class StepSample(NamedTuple):
    """Each row is a reservoir of one. `offers` counts the real steps that it has been shown."""

    observation: Nest
    action_mask: Nest
    offers: Tensor

    @classmethod
    def empty(cls, spec: EnvSpec) -> "StepSample":
        """Has fewer rows the larger they are."""
        size = sum(math.prod(leaf.shape) for leaf in tf.nest.flatten(spec.observation))
        rows = min(max(_MOST_VALUES // max(size, 1), _FEWEST_ROWS), _MOST_ROWS)
        parts = spec.observation, spec.action_mask
        observation, mask = map_nest(lambda x: tf.zeros((rows, *x.shape), x.dtype), parts)
        return cls(observation, mask, tf.zeros(rows))

    def updated(self, transitions: Transition, seed: Seed) -> "StepSample":
        """Offers each row one of a rollout's steps."""
        step, seed = transitions.step, derive(seed, _STREAM)
        places = integers(self.offers.shape, seed, math.prod(transitions.valid.shape))
        parts = merge_axes((step.observation, step.action_mask, transitions.valid))
        *drawn, is_real = map_nest(lambda x: take_rows(x, places), parts)
        offers = self.offers + tf.cast(is_real, tf.float32)
        is_taken = is_real & (uniform(offers.shape, derive(seed, 0)) * offers < 1)
        observation, mask = select(is_taken, tuple(drawn), tuple(self[:2]))
        return StepSample(observation, mask, offers)
