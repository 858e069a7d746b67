"""`fit`: epochs of executions, with Keras's callback contract kept around them."""

import bisect
import contextlib
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras

from agents_tk.collectors.base import DIVERGED
from agents_tk.collectors.selfplay import matchmaking as self_play
from agents_tk.core.randomness import make_seed
from agents_tk.core.rules import COUNT, Rule
from agents_tk.core.types import Logs
from agents_tk.envs.source import EnvLike, EnvSource
from agents_tk.training import crews, notices, room
from agents_tk.training.evaluation import Evaluator
from agents_tk.training.export_notice import ExportNotice
from agents_tk.training.faults import NO_FAULT
from agents_tk.training.hooks import FitCallback, Hooks, has_diverged, steps_until_due
from agents_tk.training.plan import UpdateLogs, plan_epochs
from agents_tk.training.progress import (
    ProgressBar,
    Verbosity,
    announce_device,
    announce_twin,
    resolve_verbosity,
)
from agents_tk.training.timings import COLLECTING, HOST
from exporters.runtime.internals import take_initial_epoch

DEFAULT_NUM_ENVS = 16
PYTHON_STEPS_PER_EXECUTION = 2048
EPISODES_RESTARTED = (
    "The episodes in progress have restarted, because this env's state could not be kept."
)


class Options(NamedTuple):
    """The keyword arguments of `Agent.fit`, which documents them."""

    epochs: int | None
    num_envs: int | None
    validation_env: EnvLike | None
    validation_episodes: int
    callbacks: Sequence[keras.callbacks.Callback] | None
    verbose: Verbosity
    initial_step: int
    aggregation: str
    workers: int
    ray_address: str | None
    max_lag: int


def fit(agent: Any, env: EnvLike, steps: int, options: Options) -> keras.callbacks.History:
    """Does the work of `Agent.fit`."""
    listeners = keras.tree.flatten(options.callbacks or [])
    if not agent.replicas.is_chief:
        # These would write the chief's files again, and at the same time.
        writers = keras.callbacks.CSVLogger, keras.callbacks.TensorBoard
        listeners = [x for x in listeners if not isinstance(x, writers)]
    with contextlib.ExitStack() as resources:
        resources.push(lambda _, error, __: _exit(listeners, error))
        resources.enter_context(agent.continuity.timings.spent_on(HOST))
        steps = COUNT.check("steps", steps)
        num_envs = None if options.num_envs is None else COUNT.check("num_envs", options.num_envs)
        epochs = None if options.epochs is None else COUNT.check("epochs", options.epochs)
        initial_step = Rule(int, at_least=0).check("initial_step", options.initial_step)
        Rule(str, choices=("mean", "last")).check("aggregation", options.aggregation)
        verbosity = resolve_verbosity(options.verbose)
        source = resources.enter_context(EnvSource(env, agent.spec, lasting=True))
        source.expect(agent.spec)
        wrappers = source.wrappers.after_training()
        notice = ExportNotice(agent, wrappers, listeners)
        if crew := crews.choose(agent, source, env, options):
            source.crew = crew
            resources.push(lambda _, error, __: crew.close(error))
        self_play.arrange(agent, source, listeners)
        evaluator = None
        if options.validation_env is not None:
            episodes = COUNT.check("validation_episodes", options.validation_episodes)
            validation_source = resources.enter_context(
                EnvSource(options.validation_env, agent.spec)
            )
            evaluator = Evaluator(agent, validation_source, episodes, wrappers=wrappers)
        # Only once all is known to be in order, since getting ready may regroup a replay buffer.
        num_envs = crews.count_envs(source, num_envs, agent.continuity.num_envs or DEFAULT_NUM_ENVS)
        run = _Run(agent, source, num_envs, evaluator, notice, verbosity, options.aggregation)
        agent.env_name, agent.continuity.wrappers = source.name, wrappers
        ends = plan_epochs(steps, run.steps_per_iteration, epochs)

        if verbosity:
            announce_device(agent)
            announce_twin(source.twin_of)
            for note in agent.policy.image_notes():
                print(note)
            listeners.append(ProgressBar(ends[-1]))
        hooks = Hooks(
            listeners,
            add_history=True,
            model=agent,
            verbose=verbosity,
            epochs=agent.continuity.epochs + len(ends),
            steps=ends[0] // run.steps_per_iteration,
            num_envs=num_envs,
        )
        resources.push(lambda _, error, __: source.end(error, agent.continuity.done >= ends[-1]))
        run.train(ends, initial_step, hooks)
    return agent.history


def _exit(listeners: list[keras.callbacks.Callback], error: BaseException | None) -> None:
    with contextlib.ExitStack() as exits:
        for listener in listeners:
            if isinstance(listener, FitCallback):
                exits.callback(listener.on_fit_exit, error)


class _Run:
    """One call of `fit`."""

    def __init__(
        self,
        agent: Any,
        source: EnvSource,
        num_envs: int,
        evaluator: Evaluator | None,
        notice: ExportNotice,
        verbosity: int,
        aggregation: str,
    ) -> None:
        self._agent, self._kept = agent, agent.continuity
        self._source, self._num_envs = source, num_envs
        self._evaluator, self._notice = evaluator, notice
        self._verbosity, self._aggregation = verbosity, aggregation
        self._scheduled = agent.coefficients.scheduled()
        self._steps_per_env, self._updates, self._waited = 0, 0, 0.0
        self._has_restarted = False
        self._rate_check = notices.RateCheck(agent)
        self._prepare()

    def train(self, ends: list[int], initial_step: int, hooks: Hooks) -> None:
        """Runs the epochs. `ends` has the step of this call at which each is over."""
        agent, kept = self._agent, self._kept
        agent.stop_training, kept.interrupted = False, 0
        hooks.on_train_begin()
        if not self._source.has_own_count:
            kept.num_envs = self._num_envs
        starts = [0, *ends]
        kept.done = max(initial_step + kept.restored, starts[min(self._backed_up(), len(ends))])
        # A checkpoint from a later call of `fit` also covers some of the calls after this one.
        kept.restored = min(kept.restored, max(0, kept.done - ends[-1]))
        if not kept.done or kept.update_logs is None:
            kept.update_logs = UpdateLogs()
        logs: Logs = {}
        if kept.done < ends[-1]:
            past = bisect.bisect_right(ends, kept.done)
            kept.epochs = max(kept.epochs, past)
            kept.first_epoch = kept.epochs - past
            hooks.count_on(kept.first_epoch + len(ends), int(agent.iterations.numpy()))
            try:
                logs = self._train_epochs(starts, hooks)
            finally:
                kept.set_aside()
        if logs:
            agent.optimizer.finalize_variable_values(agent.trainable_variables)
            last_start = logs["env_steps"] - self.steps_per_iteration
            notices.warn_of_warm_up(agent, self._updates, last_start)
        hooks.on_train_end(logs)

    def _backed_up(self) -> int:
        """Returns how many of this call's epochs a `BackupAndRestore` has just restored."""
        agent, kept = self._agent, self._kept
        # It has loaded weights and set this, and Keras never clears it.
        epoch = take_initial_epoch(agent)
        if epoch is None:
            return 0
        agent.set_learning_rates(kept.loaded_rates)
        kept.epochs = max(epoch, kept.loaded_first_epoch)
        return kept.epochs - kept.loaded_first_epoch

    def _train_epochs(self, bounds: list[int], hooks: Hooks) -> Logs:
        agent, kept = self._agent, self._kept
        self._start()
        logs: Logs = {}
        while kept.done < bounds[-1]:
            index, epoch = bisect.bisect_right(bounds, kept.done), kept.epochs
            hooks.on_epoch_begin(epoch)
            if epoch_logs := self._train_epoch(bounds[index - 1], bounds[index], hooks):
                logs = epoch_logs
                if self._evaluator:
                    logs |= self._validate(self._evaluator, hooks, not has_diverged(logs))
                kept.update_logs.begin_epoch()
                kept.epochs = epoch + 1
                hooks.on_epoch_end(epoch, logs)
            if agent.stop_training:
                break
        return logs

    def _prepare(self) -> None:
        self._length = self._agent.prepare(self._num_envs)
        room.require_rollout(self._agent, self._source, self._num_envs, self._length)
        self.steps_per_iteration = self._length * self._num_envs
        self._program = self._kept.program(self._agent, self._source, self._num_envs, self._length)
        self._program.before_learning = self._notice.review

    def _start(self) -> None:
        self._agent.enter(self._source.wrappers)
        if not self._kept.is_current(self._program):
            self._prepare()
        goes_on = self._resume()
        if self._agent.iterations.numpy():
            if self._verbosity and not goes_on:
                print(f"Continuing from the agent's weights and statistics. {EPISODES_RESTARTED}")
            for note in self._agent.restart_notes():
                notices.warn(note)

    def _resume(self) -> bool:
        self._position, goes_on = self._kept.resume(self._program, self._source, self._num_envs)
        if not goes_on:
            self._note_restart()
        return goes_on

    def _note_restart(self) -> None:
        if self._kept.no_episode_ended and not self._source.is_outside:
            notices.warn(notices.NO_EPISODE_ENDED)
        self._kept.no_episode_ended, self._has_restarted = False, True

    def _follow_callbacks(self) -> None:
        """They may have compiled the agent anew, loaded weights, or changed or played this env."""
        kept, source = self._kept, self._source
        kept.confirm_env(self._agent, source)
        if not kept.is_current(old := self._program):
            self._prepare()
            if self._program.traceable:
                self._resume()
                kept.confirm_env(self._agent, source)
            else:
                self._program.collect_from(old.envs)
        if source.is_disturbed() or kept.is_disturbed():
            self._position = kept.restart(self._program, source)
            self._note_restart()

    def _iterations_now(self, steps_left: int, hooks: keras.callbacks.CallbackList) -> int:
        agent, size = self._agent, self.steps_per_iteration
        due = steps_until_due(hooks.callbacks, int(agent.env_steps.numpy()))
        limits = [math.ceil(min(steps_left, due) / size)]
        if agent.steps_per_execution != "auto":
            limits.append(agent.steps_per_execution)
        else:
            most = agent.env_steps_per_execution()
            most = most if self._program.traceable else min(most, PYTHON_STEPS_PER_EXECUTION)
            # A callback that saves every few iterations must be called that often.
            periods = [getattr(callback, "save_freq", None) for callback in hooks.callbacks]
            limits += [most // size, *(period for period in periods if isinstance(period, int))]
        return max(1, min(limits))

    def _train_epoch(self, start: int, end: int, hooks: keras.callbacks.CallbackList) -> Logs:
        """Returns no logs if it is stopped before it has trained."""
        agent, kept = self._agent, self._kept
        logs: Logs = {}
        while True:
            hooks.on_train_batch_begin(batch := (kept.done - start) // self.steps_per_iteration)
            if not (ready := self._wait_for_rollouts(batch, hooks)):
                return logs
            count, logs = self._execute(
                int(min(ready, self._iterations_now(end - kept.done, hooks)))
            )
            hooks.on_train_batch_end(batch + count - 1, logs)
            # A callback such as TerminateOnNaN has had its chance to stop gracefully.
            if has_diverged(logs) and not agent.stop_training:
                raise FloatingPointError(DIVERGED)
            if kept.done >= end or agent.stop_training:
                return logs

    def _wait_for_rollouts(self, batch: int, hooks: keras.callbacks.CallbackList) -> float:
        """Returns how many can be had, or 0 if training is to stop."""
        while not self._agent.stop_training:
            self._follow_callbacks()
            if self._program.traceable:
                return math.inf
            collector, started = self._program.collector, time.perf_counter()
            # Asked first, so that all that was sent before a stop is learnt from.
            is_last_look = collector.asks_to_stop()
            with self._kept.timings.spent_on(COLLECTING):
                ready = collector.wait(self._length)
            self._waited += time.perf_counter() - started
            if ready:
                return ready
            if is_last_look:
                self._agent.stop_training = True
            for callback in hooks.callbacks:
                if isinstance(callback, FitCallback):
                    callback.on_train_batch_begin(batch)
        return 0

    def _execute(self, count: int) -> tuple[int, Logs]:
        """Returns the number of iterations that ran, and the logs after them."""
        agent, kept, started = self._agent, self._kept, time.perf_counter()
        # After a failure here, replay may hold steps from beyond the kept position.
        kept.keep(None)
        self._rate_check.before_execution()
        self._position, report = self._program.execute(self._position, count)
        seconds, self._waited = time.perf_counter() - started + self._waited, 0.0
        count -= report.remaining
        self._steps_per_env += count * self._length
        if report.fault != NO_FAULT:
            raise self._program.faults.error(report.fault, self._steps_per_env)
        kept.keep(self._position)
        kept.done += count * self.steps_per_iteration
        kept.episodes.add(report.totals)
        kept.no_episode_ended |= self._has_restarted
        kept.no_episode_ended &= not report.totals.episodes
        self._has_restarted, self._updates = False, self._updates + report.updates
        if report.updates:
            self._rate_check.after_execution()
        kept.update_logs.add(report.updates, report.logs, report.last_logs)
        agent.confirm_room()
        return count, {
            "env_steps": int(agent.env_steps.numpy()),
            **kept.episodes.logs(),
            **getattr(kept.update_logs, self._aggregation),
            **agent.coefficients.logs(self._scheduled),
            **agent.policy.schedule_logs(),
            **self._program.collector.logs(),
            "steps_per_second": count * self.steps_per_iteration / seconds,
        }

    def _validate(
        self, evaluator: Evaluator, hooks: keras.callbacks.CallbackList, sound: bool
    ) -> Logs:
        hooks.on_test_begin()
        scores = {"episode_return": -math.inf, "episode_length": 0.0}
        if sound:
            # The same episodes each time, so that epochs can be compared.
            scores = evaluator.run(abs(int(make_seed(self._agent.seed, 1)[0])) // 2)
        hooks.on_test_end(scores)
        return {f"val_{name}": value for name, value in scores.items()}
