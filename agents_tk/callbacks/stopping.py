"""Ending training early: at a target, or out of time."""

import time

from agents_tk.core.callback import FitCallback
from agents_tk.core.rules import Rule
from agents_tk.core.types import Logs
from agents_tk.training.hooks import monitored
from agents_tk.training.timings import PAUSED


class TargetReturn(FitCallback):
    """Stops training once `monitor` has reached `target`.

    `episode_return` is checked after each execution, and a `val_` key after each epoch.
    """

    def __init__(self, target: float, *, monitor: str = "episode_return") -> None:
        super().__init__()
        self._target, self._monitor = Rule(float).check("target", target), monitor

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        if self._monitor in logs:
            self.on_epoch_end(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if monitored(self._monitor, logs) >= self._target:
            self.model.stop_training = True


class TimeBudget(FitCallback):
    """Stops training after the execution in which `fit` has run for `seconds`, pauses aside."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._seconds = Rule(float, above=0).check("seconds", seconds)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._deadline, self._last_batch = self._clock() + self._seconds, -1

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self._clock() >= self._deadline:
            self.model.stop_training = True

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if batch == self._last_batch:  # `fit` is waiting for rollouts.
            self.on_train_batch_end(batch)
        self._last_batch = batch

    def _clock(self) -> float:
        return time.monotonic() - self.model.trainer.timings.seconds[PAUSED]
