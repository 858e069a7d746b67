"""An estimate, and what it takes to compare two of them."""

import dataclasses
import math
from typing import Any

import numpy as np

from agents_tk.core.intervals import CONFIDENCE, student_quantile
from agents_tk.core.wording import interval, number

DOUBLY_ROBUST, IMPORTANCE_WEIGHTING, FITTED_Q = "doubly_robust", "importance_weighting", "fitted_q"
NAMES = {
    DOUBLY_ROBUST: "the doubly robust method",
    IMPORTANCE_WEIGHTING: "importance weighting",
    FITTED_Q: "fitted Q evaluation",
}
# With fewer, no interval from a normal distribution can be trusted.
FEWEST_EFFECTIVE_ROWS = 30
# Of the policy's decisions. With more that the log has never tried, the value is a guess.
MOST_UNSUPPORTED = 0.05
CANNOT_TELL = "The log cannot tell what this policy is worth"


@dataclasses.dataclass(frozen=True, eq=False)
class Estimate:
    """What `estimate` returns. It prints as a few sentences.

    Attributes:
        value: The mean reward that the policy would get, or for episodes its mean return.
        low: Where a 95% interval for that begins.
        high: Where it ends.
        method: "doubly_robust", "importance_weighting" or "fitted_q".
        rows: How many it has been worked out from.
        effective_rows: How many of the policy's own decisions would tell as much.
        logged: What the log's own policy got, in those rows.
        can_tell: Whether the log supports an answer. If not, the `warnings` say why.
        warnings: What to know before relying on it.
    """

    value: float
    method: str
    rows: int
    effective_rows: float
    logged: float
    # Their sum is the error, and they are independent, and paired among the policies of one log.
    errors: np.ndarray = dataclasses.field(repr=False)
    # How much further the interval reaches, below and above, for what the errors do not show.
    slack: tuple[float, float] = dataclasses.field(repr=False)
    can_tell: bool = True
    warnings: list[str] = dataclasses.field(default_factory=list)
    is_return: bool = dataclasses.field(default=False, repr=False)

    @property
    def low(self) -> float:
        return self.value - reach(self.errors) - self.slack[0]

    @property
    def high(self) -> float:
        return self.value + reach(self.errors) + self.slack[1]

    def doubting(self, cause: str) -> "Estimate":
        """Returns it with a reason why the log cannot tell."""
        return dataclasses.replace(self.noting(f"{CANNOT_TELL}: {cause}"), can_tell=False)

    def noting(self, warning: str) -> "Estimate":
        """Returns it with one more warning."""
        return dataclasses.replace(self, warnings=[*self.warnings, warning])

    def to_json(self) -> dict[str, Any]:
        """Returns its attributes as plain values."""
        names = "value low high method rows effective_rows logged can_tell warnings"
        return {name: getattr(self, name) for name in names.split()}

    def __str__(self) -> str:
        figure = f"mean {'return' if self.is_return else 'reward'}"
        value, logged = (number(x, is_fine=True) for x in (self.value, self.logged))
        bounds = interval(self.low, self.high, is_fine=True)
        lines = [
            f"{'Estimated' if self.can_tell else 'Unreliable'} {figure}: {value} (95% interval "
            f"{bounds}). The log's own is {logged}.",
            f"By {NAMES[self.method]}, from {self.rows:,} rows, which count as "
            f"{self.effective_rows:,.0f}.",
        ]
        return "\n".join([*lines, *self.warnings])


def reach(errors: np.ndarray, confidence: float = CONFIDENCE) -> float:
    """Returns half the width of Student's interval, for a sum of independent errors."""
    if (count := len(errors)) < 2:
        return math.inf
    deviation = math.sqrt(float(np.square(errors).sum()) * count / (count - 1))
    return student_quantile(count - 1, confidence) * deviation


def effective_rows(weights: np.ndarray) -> float:
    """Returns Kish's effective sample size."""
    squares = float(np.square(weights).sum())
    return float(weights.sum()) ** 2 / squares if squares else 0.0
