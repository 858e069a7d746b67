"""`fit`: epochs of executions, with Keras's callback contract kept around them."""

import collections
import contextlib
import math
import time
import warnings
from collections.abc import Sequence
from typing import Any

import keras

from agents_tk.collectors.base import DIVERGED
from agents_tk.envs.source import EnvLike, EnvSource
from agents_tk.randomness import make_seed
from agents_tk.rules import COUNT
from agents_tk.specs import require_match
from agents_tk.training.evaluation import Evaluator
from agents_tk.training.faults import NO_FAULT
from agents_tk.training.progress import ProgressBar, Verbosity, announce_twin, resolve_verbosity
from agents_tk.types import Logs

DEFAULT_EPOCHS = 10
DEFAULT_NUM_ENVS = 16
PYTHON_STEPS_PER_EXECUTION = 2048
EPISODES_RESTARTED = (
    "The episodes in progress have restarted, because this env's state could not be kept."
)


def fit(
    agent: Any,
    env: EnvLike,
    steps: int,
    epochs: int | None,
    num_envs: int | None,
    validation_env: EnvLike | None,
    validation_episodes: int,
    callbacks: Sequence[keras.callbacks.Callback] | None,
    verbose: Verbosity,
) -> keras.callbacks.History:
    """Does the work of `Agent.fit`, which documents the arguments."""
    steps = COUNT.check("steps", steps)
    num_envs = None if num_envs is None else COUNT.check("num_envs", num_envs)
    epochs = None if epochs is None else COUNT.check("epochs", epochs)
    verbosity = resolve_verbosity(verbose)
    with contextlib.ExitStack() as resources:
        source = resources.enter_context(EnvSource(env))
        require_match(agent.spec, source.spec)
        _warn_of_wrappers(source)
        evaluator = None
        if validation_env is not None:
            episodes = COUNT.check("validation_episodes", validation_episodes)
            evaluator = Evaluator(
                agent, resources.enter_context(EnvSource(validation_env)), episodes
            )
        # Only once all is known to be in order, since getting ready may empty a replay buffer.
        run = _Run(agent, source, source.count(num_envs, DEFAULT_NUM_ENVS), evaluator, verbosity)
        agent.env_name = source.name
        plan = _plan_epochs(math.ceil(steps / run.steps_per_iteration), epochs)

        listeners = keras.tree.flatten(callbacks or [])
        if verbosity:
            announce_twin(source.twin_of)
            for note in agent.policy.image_notes():
                print(note)
            listeners.append(ProgressBar([count * run.steps_per_iteration for count in plan]))
            resources.callback(listeners[-1].close)
        hooks = keras.callbacks.CallbackList(
            listeners,
            add_history=True,
            model=agent,
            verbose=verbosity,
            epochs=len(plan),
            steps=plan[0],
        )
        run.train(plan, hooks)
    return agent.history


def _plan_epochs(iterations: int, epochs: int | None) -> list[int]:
    """Shares the iterations among the epochs, as evenly as they go."""
    count = DEFAULT_EPOCHS if epochs is None else epochs
    if epochs is not None and count > iterations:
        warnings.warn(
            f"`steps` makes only {iterations} iteration(s), so there will be that many epochs, "
            f"not {epochs}. Raise `steps`, or lower `num_envs` or `rollout_length`.",
            stacklevel=4,
        )
    count = min(count, iterations)
    return [iterations // count + (epoch < iterations % count) for epoch in range(count)]


def _warn_of_wrappers(source: EnvSource) -> None:
    if names := source.changing_wrappers():
        warnings.warn(
            f"The env is wrapped in {', '.join(names)}. What a wrapper does to observations or "
            "actions is not exported, so whoever serves the policy must do the same.",
            stacklevel=4,
        )


class _Run:
    """One call of `fit`."""

    def __init__(
        self,
        agent: Any,
        source: EnvSource,
        num_envs: int,
        evaluator: Evaluator | None,
        verbosity: int,
    ) -> None:
        self._agent = agent
        self._source = source
        self._verbosity = verbosity
        self._length = agent.prepare(num_envs)
        self.steps_per_iteration = self._length * num_envs
        self._program = agent.continuity.program(agent, source, num_envs, self._length)
        self._evaluator = evaluator
        # Means over the updates of the epoch so far, or of the last epoch that had any.
        self._update_logs = dict.fromkeys(agent.log_names, 0.0)
        self._steps_per_env = 0

    def train(self, plan: list[int], hooks: keras.callbacks.CallbackList) -> None:
        """Runs the epochs. `plan` has the number of iterations in each."""
        agent = self._agent
        agent.stop_training = False
        hooks.on_train_begin()
        # BackupAndRestore has just loaded weights and set this, and Keras never clears it.
        first_epoch, agent._initial_epoch = agent._initial_epoch or 0, None
        self._start()
        logs: Logs = {}
        for epoch in range(first_epoch, len(plan)):
            hooks.on_epoch_begin(epoch)
            logs = self._train_epoch(plan[epoch], hooks)
            if self._evaluator:
                logs |= self._validate(self._evaluator, hooks, math.isfinite(logs["loss"]))
            hooks.on_epoch_end(epoch, logs)
            if agent.stop_training:
                break
        agent.optimizer.finalize_variable_values(agent.trainable_variables)
        hooks.on_train_end(logs)

    def _start(self) -> None:
        fresh = self._program.start(self._source)
        kept = self._agent.continuity.resume(self._source, fresh)
        self._position = fresh if kept is None else kept
        notes = [EPISODES_RESTARTED] * (kept is None) + self._agent.restart_notes()
        if notes and self._verbosity and self._agent.iterations.numpy():
            print("Continuing from the agent's weights, optimizer and statistics.", *notes)

    def _iterations_per_execution(self, hooks: keras.callbacks.CallbackList) -> int:
        if self._agent.steps_per_execution != "auto":
            return self._agent.steps_per_execution
        most = self._agent.env_steps_per_execution()
        most = most if self._program.traceable else min(most, PYTHON_STEPS_PER_EXECUTION)
        # A callback that saves every few iterations must be called that often.
        periods = [getattr(callback, "save_freq", None) for callback in hooks.callbacks]
        limits = [period for period in periods if isinstance(period, int)]
        return max(1, min([most // self.steps_per_iteration, *limits]))

    def _train_epoch(self, iterations: int, hooks: keras.callbacks.CallbackList) -> Logs:
        agent, episodes = self._agent, self._agent.continuity.episodes
        sums: collections.Counter[str] = collections.Counter()
        done, updates, per_execution = 0, 0, self._iterations_per_execution(hooks)
        while True:
            hooks.on_train_batch_begin(done)
            if self._source.is_disturbed():  # Validation or a callback has played in this very env.
                self._position = self._program.start(self._source)
            started = time.perf_counter()
            count = min(per_execution, iterations - done)
            # After a failure here, replay may hold steps from beyond the kept position.
            agent.continuity.keep(None)
            self._position, report = self._program.execute(self._position, count)
            seconds = time.perf_counter() - started
            count -= report.remaining
            self._steps_per_env += count * self._length
            if report.fault != NO_FAULT:
                raise self._program.faults.error(report.fault, self._steps_per_env)
            agent.continuity.keep(self._position)
            episodes.add(report.totals)
            sums.update(report.logs)
            done, updates = done + count, updates + report.updates
            if updates:
                self._update_logs = {name: sums[name] / updates for name in agent.log_names}
            agent.confirm_room()
            logs = {
                "env_steps": int(agent.env_steps.numpy()),
                **episodes.logs(),
                **self._update_logs,
                **agent.policy.schedule_logs(),
                "steps_per_second": count * self.steps_per_iteration / seconds,
            }
            hooks.on_train_batch_end(done - 1, logs)
            # A callback such as TerminateOnNaN has had its chance to stop gracefully.
            if not math.isfinite(logs["loss"]) and not agent.stop_training:
                raise FloatingPointError(DIVERGED)
            if done == iterations or agent.stop_training:
                return logs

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
