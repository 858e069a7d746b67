"""What `fit` offers this package's callbacks, beyond Keras's hooks."""

import math
from collections.abc import Iterable

import keras

from agents_tk.core.types import Logs


class FitCallback(keras.callbacks.Callback):
    """An epoch's hooks have all run by the next `on_train_batch_begin`, so save or stop there.

    That hook is called again and again while `fit` waits for simulators.
    """

    def steps_until_due(self, env_steps: int) -> float:
        """Returns the env steps after which it wants its batch hooks called, at the latest."""
        return math.inf

    def allows_validation(self, logs: Logs) -> bool:
        """Whether the epoch that has ended with these logs may be validated."""
        return True

    def on_fit_exit(self, error: BaseException | None) -> None:
        """Is called last, however `fit` ends, and even if it has not begun."""


def steps_until_due(callbacks: Iterable[keras.callbacks.Callback], env_steps: int) -> float:
    """Returns the soonest that any of the callbacks is due."""
    ours = [callback for callback in callbacks if isinstance(callback, FitCallback)]
    return min((callback.steps_until_due(env_steps) for callback in ours), default=math.inf)


def until_multiple(env_steps: int, period: int | None) -> float:
    """Returns the steps to the next multiple of `period`, which never comes if that is None."""
    return period - env_steps % period if period else math.inf
