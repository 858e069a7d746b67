"""Collecting from simulators that act by themselves."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from agents_tk.collectors.acting import ActingStep
from agents_tk.collectors.base import Carry, Collector, PolicyOwner, example_transition
from agents_tk.collectors.portable import PortablePolicy, read_state, why_not_portable
from agents_tk.core.tensors import map_nest, merge_axes, own_function, select
from agents_tk.core.types import Logs, Nest, Rollout, Seed, Tensor, TimeStep, Transition
from agents_tk.envs.source import EnvSource
from agents_tk.external.batch import Arrays
from agents_tk.external.exchange import Exchange, Offer
from agents_tk.external.simulators import ending_for
from agents_tk.policies.base import state_at
from exporters.formats.arrays import MASK_KEY
from exporters.formats.specs import named_leaves, pack


class OutsideCollector(Collector):
    """Their episodes lie end to end, as if one env had played them all.

    What the learner needs besides is worked out here, with the weights that the simulator had.
    """

    resets_envs = False

    def __init__(self, source: EnvSource, owner: PolicyOwner, exchange: Exchange) -> None:
        super().__init__(source, owner.policy, 1)
        self._owner, self._exchange = owner, exchange

    def attach(self, length: int, acting_step: Callable[[], ActingStep]) -> None:
        owner, policy = self._owner, self.policy
        if reason := why_not_portable(policy):
            raise ValueError(f"No simulator can run this policy. {reason} Use another agent.")
        self._from_env = own_function(policy.from_env)
        self._review = own_function(self._reviewed)
        self._has_log_probs = "log_prob" in (example_transition(policy, 1).extras or ())
        iterations = int(owner.iterations.numpy())
        self._exchange.begin(PortablePolicy(policy), iterations, drops_stale=not owner.replays)

    def end(self, error: BaseException | None, is_complete: bool) -> None:
        self._exchange.end(ending_for(error, is_complete))

    def start(self, seed: Seed) -> Carry:
        return Carry((), self.policy.example_step(1), self.policy.initial_state(1))

    def wait(self, length: int) -> float:
        return self._exchange.wait(length)

    def asks_to_stop(self) -> bool:
        return self._exchange.is_stop_asked

    def logs(self) -> Logs:
        return self._exchange.logs()

    def collect(self, carry: Carry, length: int, seed: Seed) -> tuple[Carry, Rollout]:
        stretches, spec = self._exchange.take(length), self.policy.spec
        rows = {name: np.concatenate([x[name] for x, _ in stretches]) for name in stretches[0][0]}

        def column(name: str) -> Tensor:
            return tf.constant(rows[name][:, None])

        def time_step(prefix: str, first: Tensor) -> TimeStep:
            names = [prefix + name for name, _ in named_leaves(spec.observation, "observation")]
            mask = column(prefix + MASK_KEY) if spec.action_mask else ()
            return TimeStep(pack(spec.observation, map(column, names)), mask, first)

        never = tf.zeros((length, 1), tf.bool)
        memory = pack(spec.state, (column(f"state_{index}") for index in range(len(rows))))
        step = time_step("", column("first"))._replace(memory=read_state(spec.state, memory))
        names = [name for name, _ in named_leaves(spec.action, "action")]
        action = self._from_env(pack(spec.action, (rows[name] for name in names)))
        extras, state = self._extras(stretches, step, action, carry.policy_state, rows["log_prob"])
        action, extras = map_nest(lambda x: tf.expand_dims(x, 1), (action, extras))
        outcome = map(column, ("reward", "terminated", "truncated"))
        transitions = Transition._make(
            (step, action, *outcome, time_step("next/", never), extras, ~never)
        )
        rollout = Rollout(transitions, carry.policy_state, tf.constant(rows["totals"].sum(axis=0)))
        return carry._replace(policy_state=state), rollout

    def _extras(
        self,
        stretches: list[tuple[Arrays, Offer]],
        step: TimeStep,
        action: Nest,
        state: Nest,
        log_prob: np.ndarray,
    ) -> tuple[Nest, Nest]:
        """Returns the extras of each row, and the memory after the last."""
        is_given = ~np.isnan(log_prob)
        extras: Nest = {"log_prob": tf.constant(log_prob)} if self._has_log_probs else ()
        if not state and (is_given.all() or not self._has_log_probs):
            return extras, state
        versions = np.concatenate([[offer.version] * len(x["reward"]) for x, offer in stretches])
        found = after = None
        for version, weights in {offer.version: offer.weights for _, offer in stretches}.items():
            own, last = self._review(weights, step, action, state)
            found = own if found is None else select(versions == version, own, found)
            after = last if version == versions[-1] else after
        return select(is_given, extras, found) if self._has_log_probs else found, after

    def _reviewed(self, weights: Any, step: TimeStep, action: Nest, state: Nest) -> Nest:
        policy, rows = self.policy, merge_axes(step)
        with keras.StatelessScope(list(zip(policy.weights, weights, strict=True))):
            features, after = policy.unroll(step, state)
            before = map_nest(lambda first, x: tf.concat([first, x[:-1]], axis=0), state, after)
            extras = state_at(rows, before) if policy.records_memory else ()
            if self._has_log_probs:
                distribution = policy.distribution(features, rows.action_mask, action)
                extras = {"log_prob": distribution.log_prob(action)}
        return extras, map_nest(lambda x: x[-1:], after)
