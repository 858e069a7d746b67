"""Iterations of collecting and learning, compiled as far as the collector allows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from agents_tk.collectors.base import Carry, Collector
from agents_tk.collectors.compiled import CompiledCollector
from agents_tk.collectors.python import ActingStep, PythonCollector
from agents_tk.envs.auto_reset import AutoReset
from agents_tk.envs.source import EnvSource
from agents_tk.envs.tensor_env import TensorEnv
from agents_tk.networks.inspection import seed_states
from agents_tk.tensors import derive, make_seed, map_nest, run_if
from agents_tk.training.episodes import Totals, follow_episodes
from agents_tk.training.faults import NO_FAULT, FaultFinder
from agents_tk.types import Logs, Rollout, Seed, Tensor

# The streams of random numbers within an iteration.
_START, _COLLECT, _LEARN, _LAYERS = range(4)


class Position(NamedTuple):
    """All that training needs to go on from, besides the agent's weights."""

    carry: Carry
    unfinished_episodes: Tensor


class Report(NamedTuple):
    """What an execution did. `totals` and `logs` are sums over its iterations."""

    iterations: Tensor
    totals: Totals
    logs: Logs
    fault: Tensor


class Program:
    """The traced functions that train one agent on batches of one size from one kind of env.

    With a compiled env, an execution is a single function. With any other, Python collects and
    only acting and learning are compiled. The steps are the same, and are written once.
    """

    def __init__(self, agent: Any, source: EnvSource, num_envs: int, rollout_length: int) -> None:
        self._agent = agent
        self._num_envs = num_envs
        self._length = rollout_length
        self.faults = FaultFinder(source.spec, num_envs)
        self.traceable = isinstance(source.env, TensorEnv)
        self._collector: Collector
        self._execute: Callable[..., tuple[Position, Report]]
        if self.traceable:
            env = AutoReset(source.env, source.spec, num_envs)
            self._collector = CompiledCollector(env, agent.policy)
            self._learn = self._learn_if_sound
            self.train_function = self._execute = self._compile(self._iterate)
        else:
            self._acting_step = ActingStep(agent.policy, num_envs, self._compile)
            self.train_function = self._learn = self._compile(self._learn_if_sound)
            self._execute = self._iterate

    def start(self, source: EnvSource) -> Position:
        """Starts an episode in every env."""
        if not self.traceable:
            envs = source.batch(self._num_envs)
            self._collector = PythonCollector(envs, self._agent.policy, self._acting_step)
        carry = self._collector.start(self._seed(_START))
        return Position(carry, tf.zeros((self._num_envs, 2)))

    def execute(self, position: Position, iterations: int) -> tuple[Position, Report]:
        """Runs iterations until there have been enough, or one meets a fault or a NaN loss."""
        try:
            position, report = self._execute(position, tf.constant(iterations, tf.int64))
        except tf.errors.OpError as error:
            if "XLA" in error.message:
                error.add_note("To train without XLA, call `agent.compile(jit_compile=False)`.")
            raise
        return position, map_nest(lambda tensor: tensor.numpy().item(), report)

    def _compile(self, function: Callable[..., Any]) -> Any:
        if self._agent.run_eagerly:
            return function
        return tf.function(function, jit_compile=self._agent.jit_compile, autograph=False)

    def _seed(self, stream: int) -> Seed:
        """Seeds follow from the agent's seed and its saved iteration count, so runs resume."""
        return derive(derive(make_seed(self._agent.seed), self._agent.iterations), stream)

    def _iterate(self, position: Position, iterations: Tensor) -> tuple[Position, Report]:
        def goes_on(_: Position, report: Report) -> Tensor:
            sound = (report.fault == NO_FAULT) & tf.math.is_finite(report.logs["loss"])
            return sound & (report.iterations < iterations)

        def iteration(position: Position, report: Report) -> tuple[Position, Report]:
            seed = self._seed(_COLLECT)
            carry, rollout = self._collector.collect(position.carry, self._length, seed)
            unfinished, report = self._learn(rollout, position.unfinished_episodes, report)
            return Position(carry, unfinished), report

        zero = tf.constant(0.0)
        empty = Report(
            iterations=tf.constant(0, tf.int64),
            totals=Totals(zero, zero, zero),
            logs=dict.fromkeys(self._agent.log_names, zero),
            fault=tf.constant(NO_FAULT, tf.int64),
        )
        # Outside a trace, this is a plain Python loop.
        position, report = tf.while_loop(goes_on, iteration, (position, empty))
        return position, report

    def _learn_if_sound(
        self, rollout: Rollout, unfinished: Tensor, report: Report
    ) -> tuple[Tensor, Report]:
        """A rollout with a fault touches no weight, statistic or counter."""
        agent = self._agent

        def learn() -> tuple[Tensor, Report]:
            for index, state in enumerate(seed_states(agent)):
                state.assign(tf.cast(derive(self._seed(_LAYERS), index), state.dtype))
            logs = agent.learn(rollout, self._seed(_LEARN))
            agent.iterations.assign_add(1)
            agent.env_steps.assign_add(self._length * self._num_envs)
            still_unfinished, totals = follow_episodes(unfinished, rollout.transitions)
            gains = Report(tf.constant(1, tf.int64), totals, logs, tf.constant(0, tf.int64))
            return still_unfinished, map_nest(tf.add, report, gains)

        fault = self.faults.find(rollout.transitions)
        return run_if(fault == NO_FAULT, learn, (unfinished, report._replace(fault=fault)))
