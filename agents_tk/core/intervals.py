"""Student's interval for a mean."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable

CONFIDENCE = 0.95
_SLICES = 20_000


def mean_interval(draws: Iterable[float], confidence: float = CONFIDENCE) -> tuple[float, float]:
    """Returns where the true mean of independent draws lies. One draw bounds nothing."""
    if (count := len(values := list(map(float, draws)))) < 2:
        return -math.inf, math.inf
    mean = sum(values) / count
    error = math.dist(values, [mean] * count) / math.sqrt(count * (count - 1))
    reach = student_quantile(count - 1, confidence) * error
    return mean - reach, mean + reach


@functools.lru_cache(maxsize=64)
def student_quantile(freedom: int, confidence: float = CONFIDENCE) -> float:
    """Returns the t within ±t of which lies this share of the distribution."""
    # With t = √freedom · tan(angle), the angle's density goes as cos(angle) ** (freedom - 1).
    width = min(math.pi / 2, 12 / math.sqrt(freedom)) / _SLICES
    masses = [math.cos((i + 0.5) * width) ** (freedom - 1) for i in range(_SLICES)]
    below = list(itertools.accumulate(masses))
    index = bisect.bisect_left(below, wanted := confidence * below[-1])
    angle = (index + 1 - (below[index] - wanted) / masses[index]) * width
    return math.sqrt(freedom) * math.tan(angle)
