"""Finding bad values in a rollout from inside a compiled program, where nothing can raise."""

from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.collectors.acting import DIVERGED
from agents_tk.core.specs import EnvSpec, mask_groups
from agents_tk.core.tensors import count_to
from agents_tk.core.types import Tensor, Transition
from agents_tk.envs.batches.batch import NO_LEGAL_ACTION, REWARD_SPEC, fault_message
from exporters.formats.arrays import LARGEST_FLOAT, as_observed, requirement
from exporters.formats.specs import ArraySpec, named_leaves

NO_FAULT = 2**62


class FaultFinder:
    """Encodes a rollout's earliest fault as one integer, and words it afterwards."""

    def __init__(self, spec: EnvSpec, num_envs: int) -> None:
        self._spec = spec
        self._num_envs = num_envs
        leaves = named_leaves(spec.observation, "observation")
        self._leaves = [(name, as_observed(leaf)) for name, leaf in leaves]
        observation = [f"`{name}` must be {requirement(leaf)}." for name, leaf in self._leaves]
        # In the order in which a step produces them, so that a cause comes before its effects.
        self._before_step = [*observation, NO_LEGAL_ACTION]
        reward = f"`reward` must be {requirement(REWARD_SPEC)}."
        self._problems = [*self._before_step, DIVERGED, *observation, reward]

    def find(self, transitions: Transition) -> Tensor:
        """Returns the code of the earliest fault in `[T, B]` transitions, or `NO_FAULT`."""
        valid = transitions.valid
        actions = [x for x in tf.nest.flatten(transitions.action) if x.dtype.is_floating]
        checks = [
            *self._observation_checks(transitions.step.observation),
            self._has_choices(transitions.step.action_mask) if self._spec.action_mask else valid,
            tf.reduce_all([valid, *(_all_in_row(tf.math.is_finite(x)) for x in actions)], axis=0),
            *self._observation_checks(transitions.next_step.observation),
            _fits(REWARD_SPEC, transitions.reward),
        ]
        bad = tf.reshape(~tf.stack(checks, axis=1) & valid[:, None], (-1,))
        codes = tf.cast(count_to(bad.shape[0]), tf.int64)
        return tf.reduce_min(tf.where(bad, codes, tf.constant(NO_FAULT, tf.int64)))

    def error(self, code: int, earlier_steps: int) -> Exception:
        """Returns the error for a code. Each env took `earlier_steps` before that rollout."""
        row, rest = divmod(code, len(self._problems) * self._num_envs)
        check, env = divmod(rest, self._num_envs)
        if self._problems[check] == DIVERGED:
            return FloatingPointError(DIVERGED)
        step = earlier_steps + row + (check >= len(self._before_step))
        return ValueError(fault_message(env, step, self._problems[check]))

    def _observation_checks(self, observation: Any) -> list[Tensor]:
        pairs = zip(self._leaves, tf.nest.flatten(observation), strict=True)
        return [_fits(spec, value) for (_, spec), value in pairs]

    def _has_choices(self, mask: Tensor) -> Tensor:
        starts = mask_groups(self._spec)
        group_of_column = np.searchsorted(starts, np.arange(mask.shape[-1]), side="right") - 1
        counts = tf.cast(mask, tf.float32) @ tf.one_hot(group_of_column, len(starts))
        return _all_in_row(counts > 0)


def _fits(spec: ArraySpec, value: Tensor) -> Tensor:
    if spec.dtype.kind == "f":
        # XLA is twice as fast over a flat row as over an image with a few channels.
        return _all_in_row(tf.abs(tf.reshape(value, (*value.shape[:2], -1))) < LARGEST_FLOAT)
    if not spec.bounded:
        return tf.ones(value.shape[:2], tf.bool)
    return _all_in_row((value >= spec.minimum) & (value <= spec.maximum))


def _all_in_row(good: Tensor) -> Tensor:
    return tf.reduce_all(good, list(range(2, good.shape.rank)))
