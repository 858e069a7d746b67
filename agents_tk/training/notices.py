"""Warnings that a call of `fit` has lost something, or cannot learn. `verbose` hides none."""

import inspect
import warnings

import numpy as np

from agents_tk.datasets.dataset import Dataset
from agents_tk.training.learner import Learner

_OWN_PACKAGES = "agents_tk", "keras"
NO_EPISODE_ENDED = (
    "The episodes in progress have restarted before any had ended, so training may never see how "
    "one ends. Give `fit` more `steps`. Or give each call the same env instance or vector env, "
    "with no workers or replicas, and neither play nor change it in between. Evaluate on another."
)


def warn(message: str) -> None:
    """Points at the user's own line, so that Python shows it once for each of those."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _OWN_PACKAGES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def warn_of_rows_left(data: Dataset, drawn: int) -> None:
    """Warns if training has not been through all of a dataset."""
    if drawn < len(data):
        warn(
            f"Training has not yet drawn all the {len(data):,} rows of {data.name}. To learn from "
            "them all, give `fit` at least `len(data)` steps."
        )


class RateCheck:
    """Looks at the learning rate around each execution, and warns once."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self._has_warned = learner, False
        self._weights: list[np.ndarray] | None = None

    def before_execution(self, rates: list[float]) -> None:
        """A rate of 0 may be the foot of a warm-up or of a cycle, so the weights decide."""
        is_suspect = not (self._has_warned or any(rates))
        self._weights = self._read_weights() if is_suspect else None

    def after_execution(self) -> None:
        """Call this if there have been updates."""
        learner, before, self._weights = self._learner, self._weights, None
        if before is None or any(learner.learning_rates()):
            return
        if all(map(np.array_equal, before, self._read_weights())):
            self._has_warned = True
            warn(
                "The learning rate is 0, so this `fit` cannot learn. A schedule counts from the "
                'start of all training. Give a new rate with `set_parameter("learning_rate", ...)`'
                ", or an optimizer with another schedule to `compile`."
            )

    def _read_weights(self) -> list[np.ndarray]:
        return [np.array(weight.numpy()) for weight in self._learner.trainable_variables]
