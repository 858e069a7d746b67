"""What `fit` offers this package's callbacks, beyond Keras's hooks."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import keras

from agents_tk.algorithms.rewards import log_names
from agents_tk.checkpoints.saving import try_all
from agents_tk.core.rules import suggestion
from agents_tk.core.types import Logs
from exporters.runtime.internals import continue_batch_count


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
    """Keras's, but one callback's failed save does not cost the others theirs.

    Nor do Keras's callbacks expect logs that begin later, as losses do after a warm-up.
    """

    callbacks: list[keras.callbacks.Callback]

    def count_on(self, epochs: int, iterations: int) -> None:
        """Says how many epochs there will have been, and how many iterations there have."""
        self.params["epochs"] = epochs
        for callback in self.callbacks:
            # Its curves of batches would start at 0 again.
            if isinstance(callback, keras.callbacks.TensorBoard):
                continue_batch_count(callback, iterations)

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        if "loss" in logs:
            super().on_train_batch_end(batch, logs)
        else:
            self._call_each("on_train_batch_end", batch, logs)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if "loss" in logs and not has_diverged(logs):
            super().on_epoch_end(epoch, logs)
        else:
            self._call_each("on_epoch_end", epoch, logs)

    def on_train_end(self, logs: Logs) -> None:
        backups = [x for x in self.callbacks if isinstance(x, keras.callbacks.BackupAndRestore)]
        others = [x for x in self.callbacks if x not in backups]
        try_all(functools.partial(_call, x.on_train_end, logs, logs) for x in others)
        # Last, and only if all has been saved, since these delete their backups.
        self.callbacks = backups
        super().on_train_end(logs)

    def _call_each(self, name: str, number: int, logs: Logs) -> None:
        logs, absent = dict(logs), set(log_names(self.model)) - logs.keys()
        for callback in self.callbacks:
            hook = functools.partial(getattr(callback, name), number)
            monitor = getattr(callback, "monitor", None)
            waits = isinstance(monitor, str) and monitor in absent
            if isinstance(callback, keras.callbacks.CSVLogger):  # Its first row fixes the columns.
                hook(dict.fromkeys(absent, "NA") | logs)
            elif isinstance(callback, keras.callbacks.ModelCheckpoint):
                if not (waits and callback.save_best_only):
                    _call(hook, dict.fromkeys(absent, math.nan) | logs, logs)  # For its file names.
            elif waits:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", ".* conditioned on metric")
                    _call(hook, logs, logs)
            else:
                _call(hook, logs, logs)


def has_diverged(logs: Logs) -> bool:
    """Whether there is a loss, and it is not finite."""
    return not math.isfinite(logs.get("loss", 0))


def _call(hook: Callable[[Logs], Any], shown: Logs, logs: Logs) -> None:
    try:
        hook(shown)
    except FloatingPointError as error:
        if not has_diverged(logs):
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
    """Returns one of an epoch's logs, or says why it is not there. In a warm-up it may be NaN."""
    if name not in logs:
        if "steps_per_second" in logs and "loss" not in logs and not name.startswith("val_"):
            return math.nan
        needs = " Give `fit` a `validation_env`." if name.startswith("val_") else ""
        raise ValueError(
            f"`monitor` is {name!r}, which is not among the logs, {list(logs)}."
            f"{needs or suggestion(name, logs)}"
        )
    return float(logs[name])
