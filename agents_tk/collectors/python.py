"""Collecting from envs that run in Python."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from agents_tk.collectors.acting import ActingStep
from agents_tk.collectors.base import Carry, Collector
from agents_tk.core.types import Nest, Outcome, PolicyStep, Rollout, Seed, Transition
from agents_tk.envs.batches.batch import EnvBatch
from agents_tk.policies.base import Policy
from exporters.formats.specs import pack

_STORED = Outcome._fields.index("following_step")


class PythonCollector(Collector):
    """A Python loop around the compiled acting step.

    The envs run on the calling thread, so that debuggers, Ctrl-C and OpenGL contexts work.
    """

    traceable = False

    def __init__(self, envs: EnvBatch, policy: Policy, act: ActingStep) -> None:
        self._envs = envs
        self._policy = policy
        self._act = act
        self.num_envs = envs.num_envs

    def start(self, seed: Seed) -> Carry:
        if self._envs.normalizers:
            self._envs.normalizers.write(self._policy.wrappers)
        with self._watching():
            # Room is left for each env's index, which is added to the seed.
            step = self._envs.reset(int(seed[0]) % 2**30)
        return Carry((), step, self._policy.initial_exploring_state(self.num_envs))

    def collect(self, carry: Carry, length: int, seed: Seed) -> tuple[Carry, Rollout]:
        step, state = carry.step, [np.asarray(x) for x in tf.nest.flatten(carry.policy_state)]
        rows, own = [], []
        if normalizers := self._envs.normalizers:
            normalizers.write(self._policy.wrappers)
        with self._watching():
            for noise in self._act.begin_rollout(seed):
                action, state, recorded = self._act(step, state, noise)
                outcome = self._envs.step(action)
                rows.append((step, outcome[:_STORED], tuple(recorded)))
                own.append(outcome.own_reward)
                step = outcome.following_step
        if normalizers:
            self._policy.wrappers = normalizers.read().carrying(self._policy.wrappers)
        if watch := self._envs.watch:
            self._policy.wrappers = self._policy.wrappers.with_changes(watch.changes()).watched()

        layout = step, outcome[:_STORED], self._act.recorded
        # Most of the time that it takes to make a small tensor would go to choosing its device.
        with tf.device("CPU:0"):
            steps, outcomes, (actions, extras) = pack(layout, map(tf.constant, _columns(rows)))
            state_after = pack(carry.policy_state, map(tf.constant, state))
            # Never absent, since one trace of learning serves every Python env.
            own_rewards = tf.constant(np.array(own)) if len(own[0]) else outcomes[0]
        transitions = Transition.of(
            steps, PolicyStep(actions, (), extras), Outcome._make((*outcomes, (), ()))
        )
        rollout = Rollout(transitions, carry.policy_state, own_rewards=own_rewards)
        return Carry((), step, state_after), rollout

    def _watching(self) -> contextlib.AbstractContextManager[None]:
        return self._envs.watch.watching() if self._envs.watch else contextlib.nullcontext()


def _columns(rows: Sequence[Nest]) -> Iterator[np.ndarray]:
    """Stacks nests, and yields the leaves. Flattening each row would take far longer."""
    if isinstance(rows[0], dict | tuple):
        for key in sorted(rows[0]) if isinstance(rows[0], dict) else range(len(rows[0])):
            yield from _columns([row[key] for row in rows])
    else:
        yield np.array(rows)
