"""What `fit` offers this package's callbacks, beyond Keras's hooks."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import keras

from agents_tk.rules import suggestion
from agents_tk.training.saving import try_all
from agents_tk.types import Logs


class FitCallback(keras.callbacks.Callback):
    """An epoch's hooks have all run by the next `on_train_batch_begin`, so save or stop there.

    That hook is called again and again while `fit` waits for simulators.
    """

    def steps_until_due(self, env_steps: int) -> float:
        """Returns the env steps after which it wants its batch hooks called, at the latest."""
        return math.inf

    def on_fit_exit(self, error: BaseException | None) -> None:
        """Is called last, however `fit` ends, and even if it has not begun."""


class Hooks(keras.callbacks.CallbackList):
    """Keras's, but one callback's failed save does not cost the others theirs."""

    callbacks: list[keras.callbacks.Callback]

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if math.isfinite(logs["loss"]):
            super().on_epoch_end(epoch, logs)
            return
        for callback in self.callbacks:
            _call(functools.partial(callback.on_epoch_end, epoch), logs)

    def on_train_end(self, logs: Logs) -> None:
        backups = [x for x in self.callbacks if isinstance(x, keras.callbacks.BackupAndRestore)]
        others = [x for x in self.callbacks if x not in backups]
        try_all(functools.partial(_call, x.on_train_end, logs) for x in others)
        # Last, and only if all has been saved, since these delete their backups.
        self.callbacks = backups
        super().on_train_end(logs)


def _call(hook: Callable[[Logs], Any], logs: Logs) -> None:
    try:
        hook(logs)
    except FloatingPointError as error:
        if math.isfinite(logs.get("loss", 0)):
            raise
        # A callback such as TerminateOnNaN has chosen to end a diverged run gracefully.
        warnings.warn(str(error), stacklevel=2)


def steps_until_due(callbacks: Iterable[keras.callbacks.Callback], env_steps: int) -> float:
    """Returns the soonest that any of the callbacks is due."""
    ours = [callback for callback in callbacks if isinstance(callback, FitCallback)]
    return min((callback.steps_until_due(env_steps) for callback in ours), default=math.inf)


def until_multiple(env_steps: int, period: int | None) -> float:
    """Returns the steps to the next multiple of `period`, which never comes if that is None."""
    return period - env_steps % period if period else math.inf


def monitored(name: str, logs: Logs) -> float:
    """Returns one of an epoch's logs, or says why it is not there."""
    if name not in logs:
        needs = " Give `fit` a `validation_env`." if name.startswith("val_") else ""
        raise ValueError(
            f"`monitor` is {name!r}, which is not among the logs, {list(logs)}."
            f"{needs or suggestion(name, logs)}"
        )
    return float(logs[name])
