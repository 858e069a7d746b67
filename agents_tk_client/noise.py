"""Exploration noise that lasts from one step of an instance to its next."""

import math

import numpy as np

# The name of the array in a reply, and of the feature in a hello.
NOISE_CORRELATION = "noise_correlation"


class LastingNoise:
    """Standard normal Ornstein-Uhlenbeck noise for each instance."""

    def __init__(self) -> None:
        self._last: dict[int, np.ndarray] = {}

    def advance(self, instances: np.ndarray, correlation: float, fresh: np.ndarray) -> np.ndarray:
        """Returns each instance's next row of noise, given a fresh one for each."""
        for instance, row in zip(instances.tolist(), fresh, strict=True):
            if (last := self._last.get(instance)) is not None:
                row = correlation * last + math.sqrt(1 - correlation**2) * row
            self._last[instance] = row
        return np.array([self._last[instance] for instance in instances.tolist()])

    def restart(self, instances: np.ndarray) -> None:
        """Has these instances start from fresh noise."""
        for instance in instances.tolist():
            self._last.pop(instance, None)
