"""Collecting from envs that run in Python."""

import numpy as np
import tensorflow as tf

from agents_tk.collectors.acting import ActingStep
from agents_tk.collectors.base import Carry
from agents_tk.envs.batch import EnvBatch
from agents_tk.policies.base import Policy
from agents_tk.tensors import packer
from agents_tk.types import Outcome, PolicyStep, Rollout, Seed, Transition


class PythonCollector:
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
        # Room is left for each env's index, which is added to the seed.
        step = self._envs.reset(int(seed[0]) % 2**30)
        return Carry((), step, self._policy.initial_exploring_state(self.num_envs))

    def collect(self, carry: Carry, length: int, seed: Seed) -> tuple[Carry, Rollout]:
        self._act.refresh()
        step, state = carry.step, [np.asarray(x) for x in tf.nest.flatten(carry.policy_state)]
        entropy = np.asarray(seed).view(np.uint32)
        rows = []
        for step_seed in np.random.default_rng(entropy).integers(
            2**31, size=(length, 2), dtype=np.int32
        ):
            action, state, recorded = self._act(step, state, step_seed)
            outcome = self._envs.step(action)
            rows.append(tf.nest.flatten((step, outcome[:-1], tuple(recorded))))
            step = outcome.following_step

        pack = packer((step, outcome[:-1], self._act.recorded))
        columns = (tf.constant(np.array(column)) for column in zip(*rows, strict=True))
        steps, outcomes, (actions, extras) = pack(columns)
        transitions = Transition.of(
            steps, PolicyStep(actions, (), extras), Outcome._make((*outcomes, ()))
        )
        state_after = packer(carry.policy_state)(map(tf.constant, state))
        return Carry((), step, state_after), Rollout(transitions, carry.policy_state)
