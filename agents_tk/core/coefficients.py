"""The hot settings, as tensors that change without a new trace."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.core.rules import BaseSettings
from agents_tk.core.tensors import schedule_value
from agents_tk.core.types import Logs, Tensor

_LARGEST = float(np.finfo(np.float32).max)


class Coefficients:
    """`coefficients["clip_range"]` is that setting's present value, or None if it is off.

    Each has a variable, in which NaN stands for whatever schedule the trace was made with. They
    are no Keras weights, so that restoring the best weights leaves them alone.
    """

    def __init__(self, settings: BaseSettings, env_steps: tf.Variable) -> None:
        self._settings, self._env_steps = settings, env_steps
        hot = [name for name, field in settings.fields().items() if field.metadata["rule"].schedule]
        self._variables = {name: tf.Variable(math.nan, False) for name in hot}
        self.refresh()
        for name in self.scheduled():
            try:
                float(self[name])
            except (TypeError, ValueError, tf.errors.OpError) as error:
                raise ValueError(f"The schedule of `{name}` gives no number: {error}") from error

    def refresh(self) -> None:
        """Takes up the settings' present numbers."""
        for name, variable in self._variables.items():
            value = getattr(self._settings, name)
            variable.assign(value if isinstance(value, float) else math.nan)

    def __getitem__(self, name: str) -> Tensor:
        value, variable = getattr(self._settings, name), self._variables.get(name)
        if variable is None or not callable(value):
            return value if variable is None or value is None else variable.value()
        rule = self._settings.fields()[name].metadata["rule"]
        limits = [rule.at_least, rule.above, -_LARGEST], [rule.at_most, _LARGEST]
        low, high = (next(x for x in side if x is not None) for side in limits)
        scheduled = tf.clip_by_value(schedule_value(value, self._env_steps.value()), low, high)
        return tf.where(tf.math.is_nan(variable), scheduled, variable)

    def __getattr__(self, name: str) -> Any:
        """Stands in for the settings while an agent learns: the hot ones are tensors then."""
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def otherwise(self, name: str, default: Any) -> Tensor:
        """Returns a setting whose None stands for `default`, so that it is hot even then."""
        variable, value = self._variables[name], self[name]
        return tf.where(tf.math.is_nan(variable), default if value is None else value, variable)

    def scheduled(self) -> list[str]:
        """Names those that follow a schedule."""
        return [name for name in self._variables if callable(getattr(self._settings, name))]

    def logs(self, names: list[str]) -> Logs:
        """Returns the present values of some, with NaN for one that is off."""
        return {name: math.nan if (x := self[name]) is None else float(x) for name in names}
