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

from agents_tk.collectors.acting import ActingStep
from agents_tk.collectors.base import Carry, Collector
from agents_tk.collectors.totals import Totals, follow_episodes, with_totals
from agents_tk.core.shared_programs import SharedProgram, sharing
from agents_tk.core.tensors import map_nest, own_function, repeat_while, run_if
from agents_tk.core.types import Nest, Rollout, Seed, Tensor
from agents_tk.training.faults import NO_FAULT, FaultFinder
from agents_tk.training.learner import COLLECT, START, Learner, iteration_seed
from agents_tk.training.sampling import StepSample
from agents_tk.training.timings import COLLECTING, COMPILING, FUSED, LEARNING, Timings
from exporters.formats.specs import pack
from exporters.runtime.internals import as_traced, direct_call
from exporters.start_up import without_collecting


class Position(NamedTuple):
    """All that training needs to go on from, besides the agent's weights."""

    carry: Carry
    unfinished_episodes: Tensor


class Report(NamedTuple):
    """How far an execution has come."""

    remaining: Tensor  # Iterations that were asked for and have not run.
    goes_on: Tensor
    seed: Seed  # For the next rollout.
    totals: Totals  # Sums over the iterations so far, as are the next three.
    figures: Nest
    updates: Tensor
    logs: Tensor  # As the learner's `log_vector` lays them out, with the loss first.
    last_logs: Tensor  # Means over the updates of the latest iteration that had any.
    fault: Tensor
    sample: Any  # A `StepSample`, which the policy takes as the execution ends.


class Program:
    """The traced functions that train one agent on batches of one size from one kind of env.

    With a compiled env, an execution is a single function. With any other, Python collects and
    only acting and learning are compiled. The steps are the same, and are written once.

    Attributes:
        start_up: The seconds of tracing, of compiling and of the first run, as they become known.
        before_learning: Is called after each rollout that Python has collected.
        doubts_env: Whether a compiled env may have changed since it was traced.
    """

    def __init__(
        self, learner: Learner, timings: Timings, collector: Collector, length: int
    ) -> None:
        self._learner, self._timings = learner, timings
        self.collector, self.length = collector, length
        self.start_up: dict[str, float] = collections.defaultdict(float)
        self.before_learning: Callable[[], None] = lambda: None
        # Those that Python has collected are added up here, and cost the compiled part nothing.
        self._figures: list[Tensor] = []
        self.doubts_env = True
        self._env_trace: list[Any] | None = None
        self.faults = FaultFinder(collector.source.spec, collector.num_envs)
        self.is_fused = collector.traceable and not learner.run_eagerly
        self._begin: Callable[..., Report]
        self._learn: Callable[..., tuple[Tensor, Report]]
        if collector.traceable:
            self._begin, self._learn = self._empty_report, self._learn_if_sound
            self.train_function = _traced(learner, self._iterate)
            self._execute = self._directly(self.train_function, _with_no_iterations)
            self._collect = compiled(learner, self._collect_alone)
        else:
            self.train_function = _traced(learner, self._learn_if_sound)
            self._begin = self._directly(_traced(learner, self._empty_report), lambda *same: same)
            self._learn = self._directly(self.train_function, _with_a_stop)
            self._execute, self._collect = self._iterate, self._collect_alone

    def attach(self, collector: Collector) -> None:
        """Takes the collector to play through from now on, which has the same `trace_key`."""
        self.collector = collector
        collector.attach(self.length, lambda: self._acting_step)

    def start(self) -> Position:
        """Starts an episode in every env."""
        carry = self.collector.start(iteration_seed(self._learner, START))
        return Position(carry, tf.zeros((self.collector.num_envs, 2)))

    def confirm_env(self) -> bool:
        """Whether a compiled env computes what it did at the last call, if there is any doubt.

        Call it just before executing. A user's env may read any attribute or global, and only
        tracing it shows which. That takes a moment, and compiling takes seconds.
        """
        if not (self.is_fused and self.doubts_env):
            return True
        with self._timings.spent_on(COMPILING):
            before, self._env_trace = self._env_trace, self.collector.env_trace()
        self.doubts_env = False
        return before in (None, self._env_trace)

    def collect(self, position: Position, seed: Seed) -> tuple[Position, Rollout]:
        """Plays one rollout, with its totals, and does not learn from it."""
        return self._collect(position, seed)

    def execute(self, position: Position, iterations: int) -> tuple[Position, Report]:
        """Runs iterations until there have been enough, or one meets a fault or a NaN loss."""
        started = time.perf_counter() - self._timings.seconds[COMPILING]
        self._figures = []
        try:
            with self._timings.spent_on(FUSED if self.is_fused else LEARNING):
                position, report = self._execute(position, tf.constant(iterations, tf.int64))
                sample, report = report.sample, report._replace(sample=())
                report = pack(report, (x.numpy().tolist() for x in tf.nest.flatten(report)))
        except tf.errors.OpError as error:
            if isinstance(error, tf.errors.ResourceExhaustedError):
                error.add_note("To need less memory, lower `num_envs` or `rollout_length`.")
            elif "XLA" in error.message:
                error.add_note("To train without XLA, call `agent.compile(jit_compile=False)`.")
            raise
        seconds = time.perf_counter() - self._timings.seconds[COMPILING] - started
        self.start_up.setdefault("first_run_seconds", seconds)
        if report.fault == NO_FAULT and math.isfinite(report.logs[0]):
            self._keep_sample(sample, iterations - report.remaining)
        if self._figures:
            report = report._replace(figures=np.sum(self._figures, axis=0).tolist())
        return position, report

    def _collect_alone(self, position: Position, seed: Seed) -> tuple[Position, Rollout]:
        carry, rollout = self.collector.collect(position.carry, self.length, seed)
        unfinished, rollout = with_totals(position.unfinished_episodes, rollout)
        return Position(carry, unfinished), rollout

    def _keep_sample(self, sample: Any, iterations: int) -> None:
        steps = iterations * self.length * self.collector.num_envs
        is_real = (sample.offers.numpy() > 0) & (np.arange(len(sample.offers)) < steps)
        self._learner.policy.keep_sample(sample.observation, sample.action_mask, is_real, steps)

    @functools.cached_property
    def _acting_step(self) -> ActingStep:
        learner, sizes = self._learner, (self.collector.num_envs, self.length)
        with self._starting_up("trace_seconds"):
            return ActingStep(learner.policy, *sizes, learner.run_eagerly, learner.jit_compile)

    @contextlib.contextmanager
    def _starting_up(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        with self._timings.spent_on(COMPILING), without_collecting():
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
                options = contextlib.nullcontext() if self._learner.jit_compile else as_traced()
                with self._starting_up("compile_seconds"), options:
                    direct = (SharedProgram if self._learner.uses_xla else direct_call)(concrete)
                    direct(tf.nest.flatten(idle(*arguments)))
                traced.extend([direct, concrete.structured_outputs])
            return pack(traced[1], traced[0](tf.nest.flatten(arguments)))

        return call

    def _iterate(self, position: Position, iterations: Tensor) -> tuple[Position, Report]:
        def iteration(progress: tuple[Position, Report]) -> tuple[Position, Report]:
            position, report = progress
            with self._timings.spent_on(COMPILING if self.is_fused else COLLECTING):
                carry, rollout = self.collector.collect(position.carry, self.length, report.seed)
            if not self.collector.traceable:
                self._figures.append(rollout.figures)
                rollout = rollout._replace(figures=())
                self.before_learning()
            unfinished, report = self._learn(rollout, position.unfinished_episodes, report)
            return Position(carry, unfinished), report

        # Outside a trace this is a Python loop, so all arithmetic is left to the compiled parts.
        start = position, self._begin(iterations)
        return repeat_while(lambda progress: progress[1].goes_on, iteration, start)

    def _empty_report(self, iterations: Tensor) -> Report:
        zero, columns = tf.constant(0.0), len(self.collector.figure_names)
        return Report(
            remaining=iterations,
            goes_on=iterations > 0,
            seed=iteration_seed(self._learner, COLLECT),
            totals=Totals(zero, zero, zero),
            figures=tf.zeros((2, columns)) if columns and self.collector.traceable else (),
            updates=tf.constant(0),
            logs=self._learner.log_vector.zeros(),
            last_logs=self._learner.log_vector.zeros(),
            fault=tf.constant(NO_FAULT, tf.int64),
            sample=StepSample.empty(self.collector.source.spec),
        )

    def _learn_if_sound(
        self, rollout: Rollout, unfinished: Tensor, report: Report
    ) -> tuple[Tensor, Report]:
        """A rollout with a fault touches no weight, statistic or counter."""

        def learn() -> tuple[Tensor, Report]:
            still_unfinished, totals = follow_episodes(unfinished, rollout)
            updates, logs = self._learner.run_iteration(rollout, totals)
            means = logs / tf.cast(updates, tf.float32)
            return still_unfinished, report._replace(
                remaining=report.remaining - 1,
                goes_on=(report.remaining > 1) & tf.math.is_finite(logs[0]),
                seed=iteration_seed(self._learner, COLLECT),
                totals=map_nest(tf.add, report.totals, totals),
                figures=map_nest(tf.add, report.figures, rollout.figures),
                updates=report.updates + updates,
                logs=report.logs + logs,
                last_logs=tf.where(updates > 0, means, report.last_logs),
                sample=report.sample.updated(rollout.transitions, report.seed),
            )

        fault = self.faults.find(rollout.transitions)
        stopped = report._replace(goes_on=tf.constant(False), fault=fault)
        return run_if(report.goes_on & (fault == NO_FAULT), learn, (unfinished, stopped))


def compiled(learner: Learner, function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function of tensors as the learner's `compile` has asked."""
    traced = _traced(learner, function)
    return sharing(traced) if learner.jit_compile and not learner.run_eagerly else traced


def _traced(learner: Learner, function: Callable[..., Any]) -> Any:
    if learner.run_eagerly:
        return function
    return own_function(function, learner.jit_compile)


def _with_no_iterations(position: Position, iterations: Tensor) -> Nest:
    return position, tf.zeros_like(iterations)


def _with_a_stop(rollout: Rollout, unfinished: Tensor, report: Report) -> Nest:
    return rollout, unfinished, report._replace(goes_on=tf.constant(False))
