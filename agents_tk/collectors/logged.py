"""Collecting from a dataset, whose steps have been played already."""

import hashlib
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from agents_tk.collectors.acting import ActingStep
from agents_tk.collectors.base import Carry, Collector, PolicyOwner
from agents_tk.core.tensors import map_nest, merge_axes, own_function, split_axes
from agents_tk.core.types import Nest, Rollout, Seed, Tensor, TimeStep, Transition
from agents_tk.datasets.dataset import NO_SUCCESSOR, Dataset, rows_of, stream
from agents_tk.envs.source import EnvSource
from agents_tk.policies.base import state_at
from exporters.formats.arrays import as_places

STREAMS = 64


class DatasetCollector(Collector):
    """Shuffles the episodes, lays them end to end, and cuts that into streams that stand for envs.

    Each stream starts again when it has run out. So all rows are drawn once before any is twice.
    """

    is_local = True
    plays = resets_envs = False

    def __init__(self, source: EnvSource, owner: PolicyOwner) -> None:
        self._data: Dataset = source.env
        super().__init__(source, owner.policy, min(STREAMS, len(self._data)))
        self._owner = owner
        self.pass_length = -(-len(self._data) // self.num_envs)

    def attach(self, length: int, acting_step: Callable[[], ActingStep] | None = None) -> None:
        data, starts = self._data, self._data.episode_starts
        ranks = stream("order", self._owner.seed).permutation(len(starts))
        sizes = np.diff(starts, append=len(data))
        self._order = data.rows[np.argsort(np.repeat(ranks, sizes), kind="stable")]
        self._actions = map_nest(np.asarray, self.policy.from_env(data.steps.action))
        self._remember = own_function(self._memories)

    def start(self, seed: Seed) -> Carry:
        return Carry._make(
            (tf.constant(0, tf.int64), (), self.policy.initial_state(self.num_envs), ())
        )

    def collect(self, carry: Carry, length: int, seed: Seed) -> tuple[Carry, Rollout]:
        steps, times = self._data.steps, int(carry.env_state) + np.arange(length)[:, None]
        places = times % self.pass_length + self.pass_length * np.arange(self.num_envs)
        rows = self._order.take(places, mode="clip")
        following, terminated = steps.following[rows], steps.terminated[rows]
        has_next = following != NO_SUCCESSOR
        is_last = (following != rows + 1) | (rows + 1 == len(steps.first))
        is_real = places < len(self._order)
        # The last row of an episode that was cut off is only there for the one before to lead to.
        valid = is_real & (has_next | terminated)
        step = self._time_step(rows, steps.first[rows] | (times % self.pass_length == 0))
        next_step = self._time_step(np.where(has_next, following, rows), np.zeros_like(valid))
        ends = terminated & is_real, is_last & ~terminated & is_real
        action, reward = rows_of(self._actions, rows), steps.reward[rows].astype(np.float32)
        data = map_nest(tf.constant, Transition(step, action, reward, *ends, next_step, (), valid))
        extras, state = (
            self._remember(data.step, data.action, carry.policy_state)
            if carry.policy_state
            else ((), ())
        )
        is_repeat = tf.constant(np.broadcast_to(times >= self.pass_length, valid.shape))
        rollout = Rollout(data._replace(extras=extras), carry.policy_state, is_repeat=is_repeat)
        return carry._replace(env_state=carry.env_state + length, policy_state=state), rollout

    def fingerprint(self) -> str:
        data = self._data
        parts = repr(data.mark()).encode(), data.rows.tobytes(), data.steps.reward.tobytes()
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def _time_step(self, rows: np.ndarray, first: np.ndarray) -> TimeStep:
        steps, spec = self._data.steps, self._data.spec
        observation = map_nest(as_places, spec.observation, rows_of(steps.observation, rows))
        return TimeStep(observation, rows_of(steps.action_mask, rows), first)

    def _memories(self, step: TimeStep, action: Nest, state: Nest) -> tuple[Nest, Nest]:
        """Returns the memory that the policy would have had at each step, and after the last."""
        count = self.num_envs
        _, after = self.policy.unroll(step, state, actions=action)
        before = map_nest(lambda first, x: tf.concat([first, x[:-count]], 0), state, after)
        extras = split_axes(state_at(merge_axes(step), before), step.first.shape[0])
        return extras, map_nest(lambda x: x[-count:], after)


def new_rows(rollout: Rollout) -> Tensor:
    """Returns `[T * B]` weights, with 1 for each row that is real and has not been seen before."""
    valid, is_repeat = rollout.transitions.valid, rollout.is_repeat
    return merge_axes(tf.cast(valid & ~is_repeat if tf.is_tensor(is_repeat) else valid, tf.float32))
