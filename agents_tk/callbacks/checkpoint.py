"""Checkpointing during training, and resuming."""

import contextlib
import math
import os
import signal
import threading
import time
from typing import Any

from agents_tk.checkpoints import contents, folders
from agents_tk.checkpoints.manager import CheckpointManager
from agents_tk.files import exclusive
from agents_tk.rules import OPTIONAL_COUNT, Rule
from agents_tk.training import saving
from agents_tk.training.hooks import FitCallback, until_multiple
from agents_tk.types import Logs

_SECONDS = Rule(float, above=0, optional=True)


class Checkpoint(FitCallback):
    """Makes `fit` resumable: run the same script again, and it goes on to the same `steps`.

    It saves periodically, on a new best, and at the end. On Ctrl-C or SIGTERM it saves, and then
    raises `KeyboardInterrupt` or `SystemExit`. A second Ctrl-C does not wait. A save that fails
    costs that checkpoint and a warning, but if it is the last, `fit` raises.

    Args:
        folder: A local folder for this one run. A second process is refused it.
        keep: How many of the newest checkpoints stay. None keeps all.
        monitor: A key of an epoch's logs. The best checkpoint by it is kept apart.
        mode: Whether the best is the `"max"` or the `"min"`.
        every_steps: Saves at this period of env steps. None saves after each epoch.
        every_seconds: Also saves when the last checkpoint is this old.

    Attributes:
        manager: The `CheckpointManager`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        keep: int | None = 3,
        monitor: str | None = None,
        mode: str = "max",
        every_steps: int | None = None,
        every_seconds: float | None = 600,
    ) -> None:
        super().__init__()
        self.manager = CheckpointManager(folder, keep=keep, monitor=monitor, mode=mode)
        self._every_steps = OPTIONAL_COUNT.check("every_steps", every_steps)
        self._every_seconds = _SECONDS.check("every_seconds", every_seconds) or math.inf
        self._held = contextlib.ExitStack()
        self._owes_a_save = self._has_begun = False

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if self.model.replicas.is_chief:
            self._held.enter_context(exclusive(self.manager.folder))
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(number, self._note_signal)
                self._held.callback(signal.signal, number, before or signal.SIG_DFL)
        self._resume()
        self._epoch_logs: Logs | None = None
        self._saved_steps = self._tried_steps = self._env_steps()
        self._tried_at, self._has_begun = time.monotonic(), True

    def steps_until_due(self, env_steps: int) -> float:
        return until_multiple(env_steps, self._every_steps)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self._epoch_logs = logs

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._exit_if_signalled()
        if period := self._every_steps:
            is_due = self._env_steps() // period > self._tried_steps // period
        else:
            is_due = self._epoch_logs is not None
        is_old = time.monotonic() - self._tried_at >= self._every_seconds
        is_old &= self._env_steps() != self._saved_steps
        if self.model.replicas.is_chief and (
            is_due or is_old or self.manager._is_best(self._epoch_logs)
        ):
            self._save_or_warn()
        self._epoch_logs = None

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._exit_if_signalled()
        is_first = not folders.listed(self.manager.folder)
        if is_first or self._epoch_logs or self._env_steps() != self._saved_steps:
            with saving.at_the_end(f"The last checkpoint in '{self.manager.folder}'"):
                self._save()
        self._exit_if_signalled()

    def on_fit_exit(self, error: BaseException | None) -> None:
        with self._held:
            # Ctrl-C also reaches an env's subprocesses, whose end may have cut the rollout short.
            if self._owes_a_save:
                self._owes_a_save = False
                self._save_or_warn()
            elif self._has_begun and isinstance(error, ConnectionError | TimeoutError):
                # An env has gone, as a game does when its window is closed.
                self._save_progress()
            self._has_begun = False

    def _save(self) -> str:
        self._tried_steps = self._env_steps()
        try:
            path = self.manager.save_checkpoint(self.model, self._epoch_logs)
        finally:
            self._tried_at = time.monotonic()
        self._saved_steps, self._epoch_logs = self._tried_steps, None
        return path

    def _save_or_warn(self) -> None:
        with saving.in_mid_run(f"No checkpoint could be saved in '{self.manager.folder}'"):
            self._save()

    def _save_progress(self) -> None:
        if self._env_steps() != self._tried_steps:
            self._save_or_warn()

    def _resume(self) -> None:
        agent, root = self.model, self.manager.folder
        # An agent that knows the folder is where its user has put it, perhaps back at the best.
        is_known = root.resolve() in agent.continuity.checkpoint_folders
        if is_known or not folders.listed(root) + folders.listed(root / folders.BEST):
            return
        folder, before = folders.find(root), self._env_steps()
        state = contents.read_state(folder)
        if state["env_steps"] < before:
            return
        if state["replay_envs"] not in (None, self.params["num_envs"]):
            raise ValueError(
                f"The replay in '{folder}' is of {state['replay_envs']} env(s), and `num_envs` is "
                f"{self.params['num_envs']}. Change it back, or use another folder."
            )
        self.manager._load(agent, folder)
        agent.continuity.restored += state["env_steps"] - before
        if self.params["verbose"]:
            print(f"Resuming from {folder}, after {state['env_steps']:,} steps.", flush=True)

    def _note_signal(self, number: int, frame: Any) -> None:
        if self.model.continuity.interrupted and number == signal.SIGINT:
            self._owes_a_save = False
            raise KeyboardInterrupt
        self.model.continuity.interrupted, self._owes_a_save = number, True

    def _exit_if_signalled(self) -> None:
        if number := self.model.continuity.interrupted:
            self._owes_a_save = False
            path = self._save()
            if path and self.params["verbose"]:
                print(f"\nSaved the checkpoint {path}", flush=True)
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _env_steps(self) -> int:
        return int(self.model.env_steps.numpy())
