"""Student's interval for a mean."""

import functools
import math

import numpy as np
from numpy.typing import ArrayLike

CONFIDENCE = 0.95
_SLICES = 100_000


def mean_interval(values: ArrayLike, confidence: float = CONFIDENCE) -> tuple[float, float]:
    """Returns where the true mean of independent draws lies. One draw bounds nothing."""
    values = np.asarray(values, float)
    if len(values) < 2:
        return -math.inf, math.inf
    error = values.std(ddof=1) / math.sqrt(len(values))
    reach = student_quantile(len(values) - 1, confidence) * error
    return float(values.mean() - reach), float(values.mean() + reach)


@functools.lru_cache(maxsize=64)
def student_quantile(freedom: int, confidence: float = CONFIDENCE) -> float:
    """Returns the t within ±t of which lies this share of the distribution."""
    # With t = √freedom · tan(angle), the angle's density goes as cos(angle) ** (freedom - 1).
    edges = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(freedom)), _SLICES + 1)
    masses = np.cumsum([0, *np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)])
    return math.sqrt(freedom) * math.tan(np.interp(confidence * masses[-1], masses, edges))
