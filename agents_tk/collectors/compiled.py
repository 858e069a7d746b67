"""Collecting from a compiled env, inside the training program."""

import tensorflow as tf

from agents_tk.collectors.base import Carry
from agents_tk.envs.auto_reset import AutoReset
from agents_tk.policies.base import Policy
from agents_tk.tensors import derive, scan
from agents_tk.types import Rollout, Seed, Transition


class CompiledCollector:
    """One scan over acting and stepping."""

    traceable = True

    def __init__(self, env: AutoReset, policy: Policy) -> None:
        self._env = env
        self._policy = policy
        self.num_envs = env.num_envs

    def start(self, seed: Seed) -> Carry:
        return Carry(*self._env.reset(seed), self._policy.initial_exploring_state(self.num_envs))

    def collect(self, carry: Carry, length: int, seed: Seed) -> tuple[Carry, Rollout]:
        def advance(carry: Carry, seed: Seed) -> tuple[Carry, Transition]:
            chosen = self._policy.explore(carry.step, carry.policy_state, derive(seed, 0))
            action = self._policy.to_env(chosen.action)
            env_state, outcome = self._env.step(carry.env_state, action, derive(seed, 1))
            following = Carry(env_state, outcome.following_step, chosen.state)
            return following, Transition.of(carry.step, chosen, outcome)

        last, transitions = scan(advance, carry, derive(seed, tf.range(length)[:, None]))
        return last, Rollout(transitions, carry.policy_state)
