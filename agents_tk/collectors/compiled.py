"""Collecting from a compiled env, inside the training program."""

import tensorflow as tf

from agents_tk.collectors.base import Carry, Collector
from agents_tk.core.randomness import derive
from agents_tk.core.tensors import scan, split_axes
from agents_tk.core.types import Nest, Rollout, Seed, Tensor, Transition
from agents_tk.envs.batches.auto_reset import AutoReset
from agents_tk.envs.trial import try_out
from agents_tk.policies.base import Policy


class CompiledCollector(Collector):
    """One scan over acting and stepping."""

    traceable = True

    def __init__(self, env: AutoReset, policy: Policy) -> None:
        try_out(env.env)
        self._env = env
        self._policy = policy
        self.num_envs = env.num_envs

    def start(self, seed: Seed) -> Carry:
        return Carry(*self._env.reset(seed), self._policy.initial_exploring_state(self.num_envs))

    def collect(self, carry: Carry, length: int, seed: Seed) -> tuple[Carry, Rollout]:
        def advance(carry: Carry, row: tuple[Tensor, Seed]) -> tuple[Carry, Nest]:
            noise, seed = row
            chosen = self._policy.explore(carry.step, carry.policy_state, noise)
            action = self._policy.to_env(chosen.action)
            env_state, outcome = self._env.step(carry.env_state, action, seed)
            following = Carry(env_state, outcome.following_step, chosen.state)
            return following, (Transition.of(carry.step, chosen, outcome), outcome.own_reward)

        noise = split_axes(self._policy.noise(length * self.num_envs, derive(seed, 0)), length)
        seeds = derive(derive(seed, 1), tf.range(length)[:, None])
        last, (transitions, own) = scan(advance, carry, (noise, seeds), differentiable=False)
        return last, Rollout(transitions, carry.policy_state, own_rewards=own)
