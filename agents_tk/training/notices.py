"""Warnings that a call of `fit` has lost something, or cannot learn. `verbose` hides none."""

import inspect
import warnings
from typing import Any

import numpy as np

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


class RateCheck:
    """Looks at the learning rate around each execution, and warns once."""

    def __init__(self, agent: Any) -> None:
        self._agent, self._has_warned = agent, False
        self._weights: list[np.ndarray] | None = None

    def before_execution(self) -> None:
        """A rate of 0 may be the foot of a warm-up or of a cycle, so the weights decide."""
        is_suspect = not (self._has_warned or any(self._agent.learning_rates()))
        self._weights = self._read_weights() if is_suspect else None

    def after_execution(self) -> None:
        """Call this if there have been updates."""
        agent, before, self._weights = self._agent, self._weights, None
        if before is None or any(agent.learning_rates()):
            return
        if all(map(np.array_equal, before, self._read_weights())):
            self._has_warned = True
            warn(
                "The learning rate is 0, so this `fit` cannot learn. A schedule counts from the "
                'start of all training. Give a new rate with `set_parameter("learning_rate", ...)`'
                ", or an optimizer with another schedule to `compile`."
            )

    def _read_weights(self) -> list[np.ndarray]:
        return [np.array(weight.numpy()) for weight in self._agent.trainable_variables]


def warn_of_warm_up(agent: Any, updates: int, last_start: int) -> None:
    """For a call that has ended. Its last iteration began after `last_start` env steps."""
    replay, settings = agent.replay_buffer(), agent.settings
    if replay and not updates and replay.size() < settings.warmup_steps:
        warn(
            f"This `fit` was all warm-up, and has made no update: learning begins once replay "
            f"holds `warmup_steps`, {settings.warmup_steps:,}. Train for more steps, or lower that."
        )
    elif last_start < (steps := getattr(settings, "critic_warmup_steps", None) or 0):
        warn(
            f"This `fit` was all warm-up, and has trained only the critic: the policy learns after "
            f"`critic_warmup_steps`, {steps:,}. Train for more steps, or lower that."
        )
