"""Collecting from a compiled env, inside the training program."""

from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from agents_tk.collectors.acting import ActingStep
from agents_tk.collectors.base import Carry, Collector
from agents_tk.collectors.selfplay.arena import Arena
from agents_tk.core.randomness import derive
from agents_tk.core.tensors import merge_axes, scan
from agents_tk.core.types import Nest, Rollout, Seed, Tensor, Transition
from agents_tk.envs.batches import tensor_infos
from agents_tk.envs.batches.auto_reset import AutoReset
from agents_tk.envs.reuse.traces import trace
from agents_tk.envs.tensor_env import LoweredEnv
from agents_tk.envs.trial import try_out


class CompiledCollector(Collector):
    """One scan over acting and stepping."""

    traceable = is_local = True

    def attach(self, length: int, acting_step: Callable[[], ActingStep]) -> None:
        try_out(self.source.env)
        self._env = self._batch()

    def start(self, seed: Seed) -> Carry:
        keys, state = self._env.info_keys, self.policy.initial_exploring_state(self.num_envs)
        figures = tensor_infos.start(keys, self.num_envs) if keys else ()
        return Carry(*self._env.reset(seed), state, figures)

    def collect(self, carry: Carry, length: int, seed: Seed) -> tuple[Carry, Rollout]:
        def advance(carry: Carry, row: tuple[Tensor, Seed]) -> tuple[Carry, Nest]:
            noise, seed = row
            where = self._env.env, carry.env_state
            chosen = self.policy.explore_in(*where, carry.step, carry.policy_state, noise)
            action = self.policy.to_env(chosen.action)
            env_state, outcome = self._env.step(carry.env_state, action, seed)
            running = done = ()
            if keys := self._env.info_keys:
                ended = outcome.terminated | outcome.truncated
                running, done = tensor_infos.follow(keys, carry.figures, outcome.info, ended)
            following = Carry(env_state, outcome.following_step, chosen.state, running)
            return following, (Transition.of(carry.step, chosen, outcome), outcome.own_reward, done)

        noise = self.policy.rollout_noise(length, self.num_envs, derive(seed, 0))
        seeds = derive(derive(seed, 1), tf.range(length)[:, None])
        last, (transitions, own, done) = scan(advance, carry, (noise, seeds), differentiable=False)
        figures = tensor_infos.sums_and_counts(merge_axes(done)) if self.figure_names else ()
        return last, Rollout(transitions, carry.policy_state, own_rewards=own, figures=figures)

    def trace_key(self) -> Hashable:
        source = self.source
        arena = source.env if isinstance(source.env, Arena) else None
        return (
            super().trace_key(),
            source.built_in,
            arena,
            source.spec,
            source.info_keys.identity(),
            source.has_figures,
        )

    def env_trace(self) -> list[Any] | None:
        if isinstance(env := self.source.env, LoweredEnv):
            return [env.digest]
        # Nobody can change a built-in env, or a league's arena.
        is_fixed = self.source.built_in or isinstance(self.source.given, Arena)
        return None if is_fixed else trace(self._batch())

    def fingerprint(self) -> str:
        keys = self.source.info_keys.identity()
        return self.source.fingerprint() + (repr(keys) if keys else "")

    def takes_over(self, previous: Collector | None) -> bool:
        return False  # The envs hold nothing.

    def _batch(self) -> AutoReset:
        return self.source.compiled(self.num_envs)
