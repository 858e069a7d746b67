"""Training that other threads can watch and steer."""

import contextlib
import os
import signal
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import keras

from agents_tk.algorithms.agent import Agent
from agents_tk.callbacks import Checkpoint
from agents_tk.control import server
from agents_tk.control.board import COMPLETED, FAILED, PAUSED, STOPPING, Board, Result
from agents_tk.control.commands import Commands
from agents_tk.core.callback import FitCallback
from agents_tk.core.rules import Rule
from agents_tk.core.types import Logs
from agents_tk.envs.source import EnvLike
from agents_tk.training import timings

_POLL_SECONDS = 0.1


class TrainingSession:
    """One run of `fit` that takes commands, and applies them between iterations.

    One thread calls `fit`. Any other may call the rest at any time.

    Args:
        agent: The agent to train.
        export_base: The base folder for the `export` command.
        evaluation_env: The env for the `evaluate` command. None: the one that is trained on.
        rebuild: A function from the agent and a dict of changed settings to a new agent, for the
            `rebuild` command.
        run_folder: Lets `agents-tk control` and `agents-tk mcp` reach the session by this folder.
        wrappers_applied: For the `export` command, as in `Agent.export`.
    """

    def __init__(
        self,
        agent: Agent,
        *,
        export_base: str | os.PathLike[str] | None = None,
        evaluation_env: EnvLike | None = None,
        rebuild: Callable[[Agent, dict[str, Any]], Agent] | None = None,
        run_folder: str | os.PathLike[str] | None = None,
        wrappers_applied: bool = False,
    ) -> None:
        self._board, self._has_begun = Board(), False
        self._commands = Commands(
            self._board, agent, export_base, evaluation_env, rebuild, wrappers_applied
        )
        self._run_folder = None if run_folder is None else Path(run_folder).expanduser().absolute()
        self._commands.describe(metrics={}, error=None, **_progress(agent))

    @property
    def agent(self) -> Agent:
        """The agent, which a rebuild replaces."""
        return self._commands.agent

    def fit(self, env: EnvLike, steps: int, **options: Any) -> keras.callbacks.History:
        """Trains on the calling thread, with the arguments of `agent.fit`. It runs only once."""
        if self._has_begun:
            raise RuntimeError("A session runs `fit` once. Make another for `session.agent`.")
        self.agent.trainer.interrupted, self._has_begun = 0, True
        with contextlib.ExitStack() as stack:
            stack.push(lambda _, error, __: self._end(error))
            if self._run_folder:
                stack.enter_context(server.listening(self._run_folder, self))
                # A kill must not leave the status of the run before.
                self._save_status()
                # While the folder is still this session's, and before it stops listening.
                stack.callback(self._save_status)
                stack.push(lambda _, error, __: self._end(error))
            return self._train(env, steps, options)

    def submit(
        self, command: str, *, expected_revision: int | None = None, **arguments: Any
    ) -> Future[Result]:
        """Queues a command, and returns the future of its result.

        The commands are "pause", "resume", "stop", "checkpoint", "evaluate" (`episodes`), "export",
        "set" (`name`, `value`), "recompile" and "rebuild". With an `expected_revision`, one is
        rejected if the run has been steered since that revision.
        """
        return self._board.submit(command, arguments, expected_revision)

    def snapshot(self) -> dict[str, Any]:
        """Returns `state`, `env_steps`, `revision`, `metrics`, `timings` and more."""
        snapshot = self._board.snapshot()
        del snapshot["parameters"]
        # The training thread cannot post this while an env holds it up.
        is_signalled = self._has_begun and self.agent.trainer.interrupted
        if is_signalled and snapshot["state"] not in (COMPLETED, FAILED):
            snapshot["state"] = STOPPING
        return snapshot

    def list_parameters(self) -> dict[str, dict[str, Any]]:
        """Returns `agent.list_parameters()`, as of the last epoch or command."""
        return self._board.snapshot()["parameters"]

    def events(self, cursor: int = 0) -> dict[str, Any]:
        """Returns the `events` since `cursor`, the next `cursor`, and how many were `missed`.

        Events are changes of state, results and epochs. Each observer keeps its own cursor.
        """
        return self._board.events(Rule(int, at_least=0).check("cursor", cursor))

    def _train(self, env: EnvLike, steps: int, options: dict[str, Any]) -> keras.callbacks.History:
        commands, callbacks = self._commands, keras.tree.flatten(options.get("callbacks") or [])
        commands.checkpointer = next((x for x in callbacks if isinstance(x, Checkpoint)), None)
        if commands.evaluation_env is None:
            commands.evaluation_env = env
        options["callbacks"] = [_Listener(commands, self._save_status), *callbacks]
        while True:
            agent = self.agent
            with contextlib.suppress(_Rebuilt):
                return agent.fit(env, steps, **options)
            options["initial_step"] = agent.trainer.done

    def _end(self, error: BaseException | None) -> None:
        text = error and f"{type(error).__name__}: {error}"
        if number := self.agent.trainer.interrupted:
            text = f"Interrupted by {signal.Signals(number).name}."
        self._board.post(state=FAILED if error else COMPLETED, error=text, **_progress(self.agent))

    def _save_status(self) -> None:
        if self._run_folder:
            server.save_status(self._run_folder, self.snapshot())


class _Rebuilt(Exception):
    """Leaves the old agent's `fit`."""


class _Listener(FitCallback):
    def __init__(self, commands: Commands, save_status: Callable[[], None]) -> None:
        super().__init__()
        self._commands, self._board, self._save_status = commands, commands.board, save_status

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._commands.num_envs = self.params["num_envs"]
        self._commands.describe(**_progress(self.model))
        self._save_status()

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        board, trainer = self._board, self.model.trainer
        # Only those that wait now, so that a stream of commands cannot starve training.
        turns = board.waiting()
        while (turns > 0 or board["state"] == PAUSED) and not trainer.interrupted:
            with trainer.timings.spent_on(timings.PAUSED):
                request = board.take(_POLL_SECONDS)
            if request:
                turns -= 1
                self._commands.answer(request)
            elif self._commands.checkpointer:
                # A pause may last until the machine is switched off.
                self._commands.checkpointer.save_progress()
            if self._commands.agent is not self.model:
                raise _Rebuilt("its agent has been rebuilt. Connect again.")
        if trainer.interrupted:
            board.post(state=STOPPING)

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        self._board.post(metrics=self._board["metrics"] | logs, **_progress(self.model))

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self._board.post(metrics=dict(logs))
        self._board.note("epoch", epoch=epoch, metrics=dict(logs))


def _progress(agent: Agent) -> dict[str, Any]:
    return {
        "env_steps": int(agent.env_steps.numpy()),
        "timings": agent.timings(),
        "compile_report": agent.compile_report(),
    }
