"""`fit`: epochs of executions, with Keras's callback contract kept around them."""

import bisect
import contextlib
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import keras

from agents_tk.collectors.acting import DIVERGED
from agents_tk.collectors.base import Collector
from agents_tk.collectors.opening import open_collector
from agents_tk.core.callback import FitCallback, steps_until_due
from agents_tk.core.randomness import make_seed
from agents_tk.core.rules import COUNT, OPTIONAL_COUNT, Rule
from agents_tk.core.types import Logs
from agents_tk.datasets.dataset import Dataset
from agents_tk.envs.options import with_options
from agents_tk.envs.source import EnvLike, EnvSource
from agents_tk.training import notices, progress
from agents_tk.training.consent import ExportNotice
from agents_tk.training.estimation import Validator
from agents_tk.training.evaluation import Evaluator, means
from agents_tk.training.faults import NO_FAULT
from agents_tk.training.hooks import Hooks, has_diverged
from agents_tk.training.state import UpdateLogs
from agents_tk.training.timings import COLLECTING, HOST
from agents_tk.training.trainer import Trainer
from exporters.runtime.internals import take_initial_epoch

DEFAULT_EPOCHS = 10
PYTHON_STEPS_PER_EXECUTION = 2048
EPISODES_RESTARTED = (
    "The episodes in progress have restarted, because this env's state could not be kept."
)


def fit(
    trainer: Trainer,
    env: EnvLike,
    steps: int,
    *,
    epochs: int | None,
    info_keys: Mapping[str, str] | None,
    validation_env: EnvLike | None,
    validation_episodes: int,
    callbacks: Sequence[keras.callbacks.Callback] | None,
    verbose: progress.Verbosity,
    initial_step: int,
    aggregation: Literal["mean", "last"],
    **collecting: Any,
) -> keras.callbacks.History:
    """Does the work of `Agent.fit`. `collecting` is for `open_collector`."""
    learner, state, listeners = trainer.learner, trainer.state, keras.tree.flatten(callbacks or [])
    if not learner.replicas.is_chief:
        # These would write the chief's files again, and at the same time.
        writers = keras.callbacks.CSVLogger, keras.callbacks.TensorBoard
        listeners = [x for x in listeners if not isinstance(x, writers)]
    with contextlib.ExitStack() as resources:
        resources.push(lambda _, error, __: _exit(listeners, error))
        resources.enter_context(trainer.timings.spent_on(HOST))
        steps, epochs = COUNT.check("steps", steps), OPTIONAL_COUNT.check("epochs", epochs)
        initial_step = Rule(int, at_least=0).check("initial_step", initial_step)
        Rule(str, choices=("mean", "last")).check("aggregation", aggregation)
        verbosity = progress.resolve_verbosity(verbose)
        source = resources.enter_context(EnvSource(env, learner.spec, True, info_keys))
        collector = open_collector(
            learner,
            source,
            listeners,
            trainer.collector,
            last_num_envs=state.num_envs,
            steps=steps,
            **collecting,
        )
        resources.push(lambda _, error, __: collector.close(error))
        wrappers = source.wrappers.after_training()
        notice = ExportNotice(trainer, wrappers, listeners)
        evaluator: Evaluator | Validator | None = None
        if isinstance(validation_env, Dataset):
            evaluator = Validator(learner, validation_env)
        elif validation_env is not None:
            episodes = COUNT.check("validation_episodes", validation_episodes)
            validation_env = with_options(validation_env, source.record.options_for(validation_env))
            validation_source = resources.enter_context(
                EnvSource(validation_env, learner.spec, info_keys=source.info_keys)
            )
            evaluator = Evaluator(learner, validation_source, episodes, wrappers=wrappers)
        # Only once all is known to be in order, since getting ready may regroup a replay buffer.
        run = _Run(trainer, collector, evaluator, notice, verbosity, aggregation)
        state.note_env(source)
        trainer.wrappers, trainer.info_keys = wrappers, source.info_keys
        ends = _plan_epochs(steps, run.steps_per_iteration, epochs)
        if source.is_logged and (note := learner.offline_note(source.env.has_episodes)):
            notices.warn(note)
        if verbosity:
            progress.announce(learner, source.twin_of)
            listeners.append(progress.ProgressBar(trainer, ends[-1]))
        hooks = Hooks(
            listeners,
            add_history=True,
            model=learner,
            verbose=verbosity,
            epochs=state.epochs + len(ends),
            steps=ends[0] // run.steps_per_iteration,
            num_envs=collector.num_envs,
        )
        resources.push(lambda _, error, __: collector.end(error, trainer.done >= ends[-1]))
        resources.callback(learner.fit_span.set)
        run.train(steps, ends, initial_step, hooks)
    return learner.history


def _exit(listeners: list[keras.callbacks.Callback], error: BaseException | None) -> None:
    with contextlib.ExitStack() as exits:
        for listener in listeners:
            if isinstance(listener, FitCallback):
                exits.callback(listener.on_fit_exit, error)


def _plan_epochs(steps: int, steps_per_iteration: int, epochs: int | None) -> list[int]:
    """Shares whole iterations among the epochs. Returns the step at which each epoch ends."""
    iterations = math.ceil(steps / steps_per_iteration)
    if epochs is not None and epochs > iterations:
        notices.warn(
            f"`steps` makes only {iterations} iteration(s), so there will be that many epochs, "
            f"not {epochs}. Raise `steps`, or lower `num_envs` or `rollout_length`."
        )
    count = min(epochs or DEFAULT_EPOCHS, iterations)
    shares = (iterations // count + (epoch < iterations % count) for epoch in range(count))
    return [end * steps_per_iteration for end in itertools.accumulate(shares)]


class _Run:
    """One call of `fit`."""

    def __init__(
        self,
        trainer: Trainer,
        collector: Collector,
        evaluator: Evaluator | Validator | None,
        notice: ExportNotice,
        verbosity: int,
        aggregation: str,
    ) -> None:
        self._trainer, self._learner, self._collector = trainer, trainer.learner, collector
        self._evaluator, self._notice = evaluator, notice
        self._verbosity, self._aggregation = verbosity, aggregation
        self._scheduled = self._learner.coefficients.scheduled()
        self._steps_per_env, self._updates, self._waited = 0, 0, 0.0
        self._rate_check = notices.RateCheck(self._learner)
        self._prepare()

    def train(self, steps: int, ends: list[int], initial_step: int, hooks: Hooks) -> None:
        """Runs the epochs. `ends` has the step of this call at which each is over."""
        learner, trainer, state = self._learner, self._trainer, self._trainer.state
        learner.stop_training, trainer.interrupted = False, 0
        hooks.on_train_begin()
        if not self._collector.source.has_own_count:
            state.num_envs = self._collector.num_envs
        starts = [0, *ends]
        trainer.steps_to_skip += min(initial_step, ends[-1])
        self._skip_backed_up(starts)
        # A checkpoint from a later call of `fit` also covers some of the calls after this one.
        trainer.done = trainer.steps_to_skip
        trainer.steps_to_skip = max(0, trainer.done - ends[-1])
        if not trainer.done:
            state.update_logs = UpdateLogs()
        logs: Logs = {}
        if trainer.done < ends[-1]:
            past = bisect.bisect_right(ends, trainer.done)
            state.epochs = max(state.epochs, past)
            state.first_epoch = state.epochs - past
            hooks.count_on(state.first_epoch + len(ends), int(learner.iterations.numpy()))
            if not hooks.set_the_rate():
                learner.fit_span.set(int(learner.env_steps.numpy()) - trainer.done, steps)
            try:
                logs = self._train_epochs(starts, hooks)
            finally:
                self._collector.set_aside()
        if logs:
            learner.optimizer.finalize_variable_values(learner.trainable_variables)
            last_start = logs["env_steps"] - self.steps_per_iteration
            if note := learner.warm_up_note(self._updates, last_start):
                notices.warn(note)
            if (source := self._collector.source).is_logged and not learner.stop_training:
                drawn = int(trainer.position.carry.env_state) * self._collector.num_envs
                notices.warn_of_rows_left(source.env, drawn)
        hooks.on_train_end(logs)

    def _skip_backed_up(self, starts: list[int]) -> None:
        """Keras's `BackupAndRestore` tells of the epochs that it has restored, and not of steps."""
        trainer, state = self._trainer, self._trainer.state
        if (epoch := take_initial_epoch(self._learner)) is not None:
            self._learner.set_learning_rates(trainer.loaded_rates)
            state.epochs = max(epoch, trainer.loaded_first_epoch)
            past = min(state.epochs - trainer.loaded_first_epoch, len(starts) - 1)
            trainer.steps_to_skip = max(trainer.steps_to_skip, starts[past])

    def _train_epochs(self, bounds: list[int], hooks: Hooks) -> Logs:
        learner, trainer, state = self._learner, self._trainer, self._trainer.state
        self._start()
        logs: Logs = {}
        while trainer.done < bounds[-1]:
            index, epoch = bisect.bisect_right(bounds, trainer.done), state.epochs
            learner.reset_metrics()
            hooks.on_epoch_begin(epoch)
            if epoch_logs := self._train_epoch(bounds[index - 1], bounds[index], hooks):
                logs = epoch_logs
                if self._evaluator and hooks.allow_validation(logs):
                    logs |= self._validate(self._evaluator, hooks, not has_diverged(logs))
                state.update_logs.begin_epoch()
                state.epochs = epoch + 1
                hooks.on_epoch_end(epoch, logs)
            if learner.stop_training:
                break
        return logs

    def _prepare(self) -> None:
        length = self._learner.prepare(self._collector.num_envs)
        self.steps_per_iteration = length * self._collector.num_envs
        self._program = self._trainer.prepare(self._collector, length)
        self._program.before_learning = self._notice.review

    def _start(self) -> None:
        keys = self._trainer.info_keys  # A run that resumes may have outgrown a rare event.
        keys.seen |= self._trainer.state.episodes.reported(keys) if self._trainer.done else set()
        self._learner.enter(self._collector.source.wrappers)
        if self._trainer.program is not self._program:
            self._prepare()
        goes_on = self._trainer.resume(self._program, self._collector)
        if self._learner.iterations.numpy():
            if self._verbosity and self._collector.plays and not goes_on:
                print(f"Continuing from the agent's weights and statistics. {EPISODES_RESTARTED}")
            if note := self._learner.restart_note():
                notices.warn(note)

    def _follow_callbacks(self) -> None:
        """They may have compiled the agent anew, loaded weights, or changed or played this env."""
        trainer = self._trainer
        trainer.confirm_env()
        if trainer.program is not self._program:
            self._prepare()
            trainer.resume(self._program, self._collector)
            trainer.confirm_env()
        trainer.restart_if_disturbed(self._program)

    def _iterations_now(self, steps_left: int, hooks: Hooks) -> int:
        learner, size = self._learner, self.steps_per_iteration
        due = steps_until_due(hooks.callbacks, int(learner.env_steps.numpy()))
        limits = [math.ceil(min(steps_left, due) / size)]
        if learner.steps_per_execution != "auto":
            limits.append(learner.steps_per_execution)
        else:
            most = learner.env_steps_per_execution()
            most = most if self._collector.traceable else min(most, PYTHON_STEPS_PER_EXECUTION)
            # A callback that saves every few iterations must be called that often.
            periods = [getattr(callback, "save_freq", None) for callback in hooks.callbacks]
            limits += [most // size, *(period for period in periods if isinstance(period, int))]
        return max(1, min(limits))

    def _train_epoch(self, start: int, end: int, hooks: Hooks) -> Logs:
        """Returns no logs if it is stopped before it has trained."""
        learner, trainer = self._learner, self._trainer
        logs: Logs = {}
        while True:
            hooks.on_train_batch_begin(batch := (trainer.done - start) // self.steps_per_iteration)
            if not (ready := self._wait_for_rollouts(batch, hooks)):
                return logs
            wanted = self._iterations_now(end - trainer.done, hooks)
            count, logs = self._execute(int(min(ready, wanted)))
            hooks.on_train_batch_end(batch + count - 1, logs)
            # A callback such as TerminateOnNaN has had its chance to stop gracefully.
            if has_diverged(logs) and not learner.stop_training:
                raise FloatingPointError(DIVERGED)
            if trainer.done >= end or learner.stop_training:
                return logs

    def _wait_for_rollouts(self, batch: int, hooks: Hooks) -> float:
        """Returns how many can be had, or 0 if training is to stop."""
        while not self._learner.stop_training:
            self._follow_callbacks()
            if self._collector.is_local:
                return math.inf
            started = time.perf_counter()
            # Asked first, so that all that was sent before a stop is learnt from.
            is_last_look = self._collector.asks_to_stop()
            with self._trainer.timings.spent_on(COLLECTING):
                ready = self._collector.wait(self._program.length)
            self._waited += time.perf_counter() - started
            if ready:
                return ready
            if is_last_look:
                self._learner.stop_training = True
            for callback in hooks.callbacks:
                if isinstance(callback, FitCallback):
                    callback.on_train_batch_begin(batch)
        return 0

    def _execute(self, count: int) -> tuple[int, Logs]:
        """Returns the number of iterations that ran, and the logs after them."""
        learner, trainer, state = self._learner, self._trainer, self._trainer.state
        started = time.perf_counter()
        trainer.leave()
        self._rate_check.before_execution(rates := learner.learning_rates())
        try:
            position, report = self._program.execute(trainer.position, count)
        except BaseException:
            learner.set_learning_rates(rates)  # The failed iteration has left them annealed.
            raise
        seconds, self._waited = time.perf_counter() - started + self._waited, 0.0
        count -= report.remaining
        self._steps_per_env += count * self._program.length
        if report.fault != NO_FAULT:
            raise self._program.faults.error(report.fault, self._steps_per_env)
        trainer.stand_at(position)
        trainer.done += count * self.steps_per_iteration
        trainer.count_episodes(report.totals, report.figures)
        if report.updates:
            self._updates += report.updates
            self._rate_check.after_execution()
            sums, last = map(learner.log_vector.unpack, (report.logs, report.last_logs))
            state.update_logs.add(report.updates, sums, last, learner.metric_logs())
        learner.confirm_memory()
        return count, {
            "env_steps": int(learner.env_steps.numpy()),
            **trainer.episode_logs(),
            **getattr(state.update_logs, self._aggregation),
            **learner.annealing_logs(),
            **learner.coefficients.logs(self._scheduled),
            **learner.policy.schedule_logs(),
            **self._collector.logs(),
            "steps_per_second": count * self.steps_per_iteration / seconds,
        }

    def _validate(self, evaluator: Evaluator | Validator, hooks: Hooks, sound: bool) -> Logs:
        hooks.on_test_begin()
        scores = {"episode_return": -math.inf, "episode_length": 0.0}
        if sound:
            # The same episodes each time, so that epochs can be compared.
            scores = means(evaluator.run(abs(int(make_seed(self._learner.seed, 1)[0])) // 2))
        hooks.on_test_end(scores)
        return {f"val_{name}": value for name, value in scores.items()}
