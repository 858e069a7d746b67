"""Iterations of collecting and learning, compiled as far as the collector allows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from agents_tk.collectors.acting import ActingStep
from agents_tk.collectors.base import Carry, Collector
from agents_tk.collectors.compiled import CompiledCollector
from agents_tk.collectors.python import PythonCollector
from agents_tk.envs.auto_reset import AutoReset
from agents_tk.envs.source import EnvSource
from agents_tk.envs.tensor_env import TensorEnv
from agents_tk.networks.inspection import seed_states
from agents_tk.randomness import derive, make_seed
from agents_tk.tensors import map_nest, repeat_while, run_if
from agents_tk.training.episodes import Totals, follow_episodes
from agents_tk.training.faults import NO_FAULT, FaultFinder
from agents_tk.types import Logs, Rollout, Seed, Tensor
from exporters.direct_call import direct_call
from exporters.specs import pack

# The streams of random numbers within an iteration.
_START, _COLLECT, _LEARN, _LAYERS = range(4)


class Position(NamedTuple):
    """All that training needs to go on from, besides the agent's weights."""

    carry: Carry
    unfinished_episodes: Tensor


class Report(NamedTuple):
    """How far an execution has come."""

    remaining: Tensor  # Iterations that were asked for and have not run.
    goes_on: Tensor
    seed: Seed  # For the next rollout.
    totals: Totals  # Sums over the iterations so far, as are the next two.
    updates: Tensor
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
        self._begin: Callable[..., Report]
        self._learn: Callable[..., tuple[Tensor, Report]]
        if self.traceable:
            env = AutoReset(source.env, source.spec, num_envs)
            self._collector = CompiledCollector(env, agent.policy)
            self._begin, self._learn = self._empty_report, self._learn_if_sound
            self.train_function = self._compile(self._iterate)
            self._execute = _called_directly(self.train_function)
        else:
            self._acting_step = ActingStep(
                agent.policy, num_envs, rollout_length, agent.run_eagerly, agent.jit_compile
            )
            self.train_function = self._compile(self._learn_if_sound)
            self._begin = _called_directly(self._compile(self._empty_report))
            self._learn, self._execute = _called_directly(self.train_function), self._iterate

    def start(self, source: EnvSource) -> Position:
        """Starts an episode in every env."""
        if not self.traceable:
            source.claim()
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
        return position, pack(report, (x.numpy().tolist() for x in tf.nest.flatten(report)))

    def _compile(self, function: Callable[..., Any]) -> Any:
        if self._agent.run_eagerly:
            return function
        return tf.function(function, jit_compile=self._agent.jit_compile, autograph=False)

    def _seed(self, stream: int) -> Seed:
        """Seeds follow from the agent's seed and its saved iteration count, so runs resume."""
        return derive(derive(make_seed(self._agent.seed), self._agent.iterations), stream)

    def _iterate(self, position: Position, iterations: Tensor) -> tuple[Position, Report]:
        def iteration(progress: tuple[Position, Report]) -> tuple[Position, Report]:
            position, report = progress
            carry, rollout = self._collector.collect(position.carry, self._length, report.seed)
            unfinished, report = self._learn(rollout, position.unfinished_episodes, report)
            return Position(carry, unfinished), report

        # Outside a trace this is a Python loop, so all arithmetic is left to the compiled parts.
        start = position, self._begin(iterations)
        return repeat_while(lambda progress: progress[1].goes_on, iteration, start)

    def _empty_report(self, iterations: Tensor) -> Report:
        zero = tf.constant(0.0)
        return Report(
            remaining=iterations,
            goes_on=tf.constant(True),
            seed=self._seed(_COLLECT),
            totals=Totals(zero, zero, zero),
            updates=tf.constant(0),
            logs=dict.fromkeys(self._agent.log_names, zero),
            fault=tf.constant(NO_FAULT, tf.int64),
        )

    def _learn_if_sound(
        self, rollout: Rollout, unfinished: Tensor, report: Report
    ) -> tuple[Tensor, Report]:
        """A rollout with a fault touches no weight, statistic or counter."""
        agent = self._agent

        def learn() -> tuple[Tensor, Report]:
            for index, state in enumerate(seed_states(agent)):
                state.assign(tf.cast(derive(self._seed(_LAYERS), index), state.dtype))
            updates, logs = agent.learn(
                _clip_rewards(rollout, agent.settings.reward_clip), self._seed(_LEARN)
            )
            agent.iterations.assign_add(1)
            agent.env_steps.assign_add(self._length * self._num_envs)
            agent.policy.follow_schedule(agent.env_steps.value)
            still_unfinished, totals = follow_episodes(unfinished, rollout.transitions)
            return still_unfinished, report._replace(
                remaining=report.remaining - 1,
                goes_on=(report.remaining > 1) & tf.math.is_finite(logs["loss"]),
                seed=self._seed(_COLLECT),
                totals=map_nest(tf.add, report.totals, totals),
                updates=report.updates + updates,
                logs=map_nest(tf.add, report.logs, logs),
            )

        fault = self.faults.find(rollout.transitions)
        stopped = report._replace(goes_on=tf.constant(False), fault=fault)
        return run_if(fault == NO_FAULT, learn, (unfinished, stopped))


def _clip_rewards(rollout: Rollout, size: float | None) -> Rollout:
    if size is None:
        return rollout
    reward = tf.clip_by_value(rollout.transitions.reward, -size, size)
    return rollout._replace(transitions=rollout.transitions._replace(reward=reward))


def _called_directly(function: Any) -> Callable[..., Any]:
    """Traces a `tf.function` on its first call. All later calls must have the same shapes."""
    if not hasattr(function, "get_concrete_function"):
        return function
    traced: list[Any] = []

    def call(*arguments: Any) -> Any:
        if not traced:
            concrete = function.get_concrete_function(*arguments)
            traced.extend([direct_call(concrete), concrete.structured_outputs])
        return pack(traced[1], traced[0](tf.nest.flatten(arguments)))

    return call
