"""Iterations of collecting and learning, compiled as far as the collector allows."""

import collections
import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from agents_tk.algorithms import rewards
from agents_tk.collectors.acting import ActingStep
from agents_tk.collectors.base import Carry, Collector
from agents_tk.collectors.compiled import CompiledCollector
from agents_tk.collectors.outside import OutsideCollector
from agents_tk.collectors.player import Share
from agents_tk.collectors.python import PythonCollector
from agents_tk.collectors.totals import Totals, follow_episodes
from agents_tk.core.randomness import derive, make_seed
from agents_tk.core.tensors import map_nest, repeat_while, run_if
from agents_tk.core.types import Logs, Nest, Rollout, Seed, Tensor
from agents_tk.envs.batches.auto_reset import AutoReset
from agents_tk.envs.batches.batch import EnvBatch
from agents_tk.envs.reuse.traces import trace
from agents_tk.envs.source import EnvSource
from agents_tk.external.exchange import Exchange
from agents_tk.networks.inspection import has_convolutions, seed_random_layers
from agents_tk.training.faults import NO_FAULT, FaultFinder
from agents_tk.training.timings import COLLECTING, COMPILING, FUSED, LEARNING
from exporters.formats.specs import pack
from exporters.runtime.internals import as_traced, direct_call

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
    last_logs: Logs  # Means over the updates of the latest iteration that had any.
    fault: Tensor


class Program:
    """The traced functions that train one agent on batches of one size from one kind of env.

    With a compiled env, an execution is a single function. With any other, Python collects and
    only acting and learning are compiled. The steps are the same, and are written once.

    Attributes:
        place: Where the envs run, unless that is in the program.
        start_up: The seconds of tracing, of compiling and of the first run, as they become known.
        before_learning: Is called after each rollout that Python has collected.
        envs: The batch, crew or exchange that is played, unless the env is compiled.
        doubts_env: Whether a compiled env may have changed since it was traced.
    """

    def __init__(self, agent: Any, source: EnvSource, num_envs: int, rollout_length: int) -> None:
        self._agent, self._timings = agent, agent.continuity.timings
        self.start_up: dict[str, float] = collections.defaultdict(float)
        self.before_learning: Callable[[], None] = lambda: None
        self._latest: tuple[Position, float] | None = None
        self._rollout: Rollout | None = None
        self.envs: Any = None
        self.doubts_env = True
        self._env_trace: list[Any] | None = None
        self._num_envs = num_envs
        self._length = rollout_length
        self.faults = FaultFinder(source.spec, num_envs)
        self.traceable = source.is_compiled
        self.place = (
            "Others play the envs."
            if source.crew or source.is_outside
            else "The env runs in Python."
        )
        self.is_fused = self.traceable and not agent.run_eagerly
        self.collector: Collector
        self._begin: Callable[..., Report]
        self._learn: Callable[..., tuple[Tensor, Report]]
        if self.traceable:
            self._begin, self._learn = self._empty_report, self._learn_if_sound
            self.train_function = self._compile(self._iterate)
            self._execute = self._directly(self.train_function, _with_no_iterations)
        else:
            self.train_function = self._compile(self._learn_if_sound)
            self._begin = self._directly(self._compile(self._empty_report), lambda *same: same)
            self._learn = self._directly(self.train_function, _with_a_stop)
            self._execute = self._iterate

    def start(self, source: EnvSource) -> Position:
        """Starts an episode in every env."""
        if self.traceable:
            self.collector = CompiledCollector(self._batch_of(source), self._agent.policy)
        else:
            source.claim()
            self.collect_from(
                source.crew or source.exchange() or source.batch(self._num_envs, self._agent)
            )
        carry = self.collector.start(self._seed(_START))
        return Position(carry, tf.zeros((self._num_envs, 2)))

    def collect_from(self, envs: Any) -> None:
        """Takes over envs that are not compiled. A batch goes on with its episodes."""
        self.envs, agent = envs, self._agent
        if isinstance(envs, Exchange):
            iterations, replays = int(agent.iterations.numpy()), agent.replay_buffer() is not None
            self.collector = OutsideCollector(envs, agent.policy, iterations, replays)
        elif isinstance(envs, EnvBatch):
            self.collector = PythonCollector(envs, agent.policy, self._acting_step)
        else:
            use_xla = agent._xla.is_used and not has_convolutions(agent.policy)
            envs.begin(
                agent, Share(self._num_envs // envs.count, self._length, agent.run_eagerly, use_xla)
            )
            self.collector = envs

    def confirm_env(self, source: EnvSource) -> bool:
        """Whether a compiled env computes what it did at the last call, if there is any doubt.

        Call it just before executing. A user's env may read any attribute or global, and only
        tracing it shows which. That takes a moment, and compiling takes seconds.
        """
        if not (self.is_fused and self.doubts_env):
            return True
        with self._timings.spent_on(COMPILING):
            before, self._env_trace = self._env_trace, trace(self._batch_of(source))
        self.doubts_env = False
        return before in (None, self._env_trace)

    def execute(self, position: Position, iterations: int) -> tuple[Position, Report]:
        """Runs iterations until there have been enough, or one meets a fault or a NaN loss."""
        started = time.perf_counter() - self._timings.seconds[COMPILING]
        try:
            with self._timings.spent_on(FUSED if self.is_fused else LEARNING):
                position, report = self._execute(position, tf.constant(iterations, tf.int64))
                report = pack(report, (x.numpy().tolist() for x in tf.nest.flatten(report)))
        except tf.errors.OpError as error:
            if isinstance(error, tf.errors.ResourceExhaustedError):
                error.add_note("To need less memory, lower `num_envs` or `rollout_length`.")
            elif "XLA" in error.message:
                error.add_note("To train without XLA, call `agent.compile(jit_compile=False)`.")
            raise
        seconds = time.perf_counter() - self._timings.seconds[COMPILING] - started
        self.start_up.setdefault("first_run_seconds", seconds)
        self._latest = position, seconds / iterations
        if report.fault == NO_FAULT and math.isfinite(report.logs["loss"]):
            self._keep_sample(position)
        self._rollout = None
        return position, report

    def measure_collecting(self) -> None:
        """No clock runs inside XLA, so collecting is compiled and timed by itself. It is pure."""
        if self.is_fused and self._latest and self._timings.collecting_share is None:
            (position, whole), seconds = self._latest, []
            collect = self._compile(lambda *x: self.collector.collect(x[0], self._length, x[1]))
            with self._timings.spent_on(COMPILING):
                arguments = position.carry, self._seed(_COLLECT)
                call = direct_call(collect.get_concrete_function(*arguments))
                for _ in range(4):
                    started = time.perf_counter()
                    call(tf.nest.flatten(arguments))[-1].numpy()
                    seconds.append(time.perf_counter() - started)
            self._timings.collecting_share = min(*seconds, whole) / whole

    def _keep_sample(self, position: Position) -> None:
        """Rollouts never leave a compiled program, but the steps that it stands at do."""
        if self._rollout is None:
            steps, is_real = position.carry.step, np.ones(self._num_envs, bool)
        else:
            steps, is_real = self._rollout.transitions.step, self._rollout.transitions.valid
        self._agent.policy.keep_sample(steps, is_real)

    def _batch_of(self, source: EnvSource) -> AutoReset:
        return AutoReset(source.env, source.spec, self._num_envs)

    @functools.cached_property
    def _acting_step(self) -> ActingStep:
        agent = self._agent
        with self._starting_up("trace_seconds"):
            sizes = self._num_envs, self._length
            return ActingStep(agent.policy, *sizes, agent.run_eagerly, agent.jit_compile)

    @contextlib.contextmanager
    def _starting_up(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        with self._timings.spent_on(COMPILING):
            yield
        self.start_up[part] += time.perf_counter() - started

    def _directly(self, function: Any, idle: Callable[..., Nest]) -> Callable[..., Any]:
        """Traces a `tf.function` on its first call. All later calls must have the same shapes.

        `idle` changes the arguments so that nothing is done, which times the compiler alone.
        """
        if not hasattr(function, "get_concrete_function"):
            return function
        traced: list[Any] = []

        def call(*arguments: Any) -> Any:
            if not traced:
                with self._starting_up("trace_seconds"):
                    concrete = function.get_concrete_function(*arguments)
                options = contextlib.nullcontext() if self._agent.jit_compile else as_traced()
                with self._starting_up("compile_seconds"), options:
                    (direct := direct_call(concrete))(tf.nest.flatten(idle(*arguments)))
                traced.extend([direct, concrete.structured_outputs])
            return pack(traced[1], traced[0](tf.nest.flatten(arguments)))

        return call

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
            with self._timings.spent_on(COMPILING if self.is_fused else COLLECTING):
                carry, rollout = self.collector.collect(position.carry, self._length, report.seed)
            if not self.traceable:
                self._rollout = rollout
                self.before_learning()
            unfinished, report = self._learn(rollout, position.unfinished_episodes, report)
            return Position(carry, unfinished), report

        # Outside a trace this is a Python loop, so all arithmetic is left to the compiled parts.
        start = position, self._begin(iterations)
        return repeat_while(lambda progress: progress[1].goes_on, iteration, start)

    def _empty_report(self, iterations: Tensor) -> Report:
        zero = tf.constant(0.0)
        return Report(
            remaining=iterations,
            goes_on=iterations > 0,
            seed=self._seed(_COLLECT),
            totals=Totals(zero, zero, zero),
            updates=tf.constant(0),
            logs=dict.fromkeys(rewards.log_names(self._agent), zero),
            last_logs=dict.fromkeys(rewards.log_names(self._agent), zero),
            fault=tf.constant(NO_FAULT, tf.int64),
        )

    def _learn_if_sound(
        self, rollout: Rollout, unfinished: Tensor, report: Report
    ) -> tuple[Tensor, Report]:
        """A rollout with a fault touches no weight, statistic or counter."""
        agent = self._agent

        def learn() -> tuple[Tensor, Report]:
            seed_random_layers(agent, self._seed(_LAYERS))
            still_unfinished, totals = follow_episodes(unfinished, rollout)
            rewarded, means = rewards.for_learning(agent, rollout, totals)
            updates, logs = agent.learn(rewarded, self._seed(_LEARN))
            logs |= {name: x * tf.cast(updates, tf.float32) for name, x in means.items()}
            agent.iterations.assign_add(1)
            agent.env_steps.assign_add(self._length * self._num_envs)
            agent.follow_settings()
            return still_unfinished, report._replace(
                remaining=report.remaining - 1,
                goes_on=(report.remaining > 1) & tf.math.is_finite(logs["loss"]),
                seed=self._seed(_COLLECT),
                totals=map_nest(tf.add, report.totals, totals),
                updates=report.updates + updates,
                logs=map_nest(tf.add, report.logs, logs),
                last_logs=map_nest(
                    lambda new, old: tf.where(updates > 0, new / tf.cast(updates, tf.float32), old),
                    logs,
                    report.last_logs,
                ),
            )

        fault = self.faults.find(rollout.transitions)
        stopped = report._replace(goes_on=tf.constant(False), fault=fault)
        return run_if(report.goes_on & (fault == NO_FAULT), learn, (unfinished, stopped))


def _with_no_iterations(position: Position, iterations: Tensor) -> Nest:
    return position, tf.zeros_like(iterations)


def _with_a_stop(rollout: Rollout, unfinished: Tensor, report: Report) -> Nest:
    return rollout, unfinished, report._replace(goes_on=tf.constant(False))
