"""The value of a policy that makes one decision, from the propensities of another's.

Self-normalised importance weighting is from Swaminathan and Joachims (2015), and the doubly robust
estimate from Dudík, Langford and Li (2011).
"""

import math
from typing import NamedTuple

import numpy as np

from agents_tk.core.intervals import student_quantile
from agents_tk.estimates.result import (
    DOUBLY_ROBUST,
    FEWEST_EFFECTIVE_ROWS,
    MOST_UNSUPPORTED,
    Estimate,
    effective_rows,
    reach,
)
from agents_tk.estimates.support import lonely_share

# The mean weight must be this many standard errors from 1 for that to be no chance.
_ERRORS = 3.0


class Rows(NamedTuple):
    """What the estimators need of each logged decision."""

    reward: np.ndarray
    weight: np.ndarray  # The policy's chance of the logged action, over the log's.
    untried: np.ndarray  # The policy's chance of an action that is nowhere in the log.
    predicted: np.ndarray  # A model's reward for the logged action.
    expected: np.ndarray  # Its mean over the policy's actions.


def importance_weighting(rows: Rows) -> tuple[float, np.ndarray]:
    """Returns the self-normalised estimate, and each row's part in its error."""
    if not (total := rows.weight.sum()):
        return math.nan, np.zeros(len(rows.weight))
    value = float(rows.weight @ rows.reward / total)
    return value, rows.weight * (rows.reward - value) / total


def doubly_robust(rows: Rows) -> tuple[float, np.ndarray]:
    """Returns the model's estimate with its weighted errors added, and the parts likewise."""
    terms = rows.expected + rows.weight * (rows.reward - rows.predicted)
    return float(terms.mean()), (terms - terms.mean()) / len(terms)


def centred(rows: Rows, is_first_fold: np.ndarray) -> Rows:
    """Shifts each fold's predictions by the other's mean error on the policy's own actions.

    The model has been fitted to all actions alike, and what it misses there is the most costly.
    """
    shift = np.zeros(len(rows.reward))
    for fold in (is_first_fold, ~is_first_fold):
        weights, errors = rows.weight[~fold], (rows.reward - rows.predicted)[~fold]
        shift[fold] = weights @ errors / (weights.sum() or 1)
    return rows._replace(predicted=rows.predicted + shift, expected=rows.expected + shift)


def unmatched_share(weights: np.ndarray, observed: np.ndarray) -> float:
    """Returns the share of rows near which the log has never done what the policy would.

    The mean weight shows that too, but with many actions only in a very long log.
    """
    # So many that about 10 should have.
    count = math.ceil(10 * len(weights) / max(effective_rows(weights), 1))
    return lonely_share(observed, count, lambda _, near: bool(weights[near].any()))


def judged(rows: Rows, method: str, unmatched: float = 0.0) -> Estimate:
    """Returns an estimate whose interval also allows for what the log has not shown."""
    value, errors = (doubly_robust if method == DOUBLY_ROBUST else importance_weighting)(rows)
    count, effective = len(rows.reward), effective_rows(rows.weight)
    least, most = float(rows.reward.min()), float(rows.reward.max())
    # Weights average 1 if the log could take every action that the policy does.
    shortfall, noise = 1 - float(rows.weight.mean()), float(rows.weight.std()) / math.sqrt(count)
    is_off = abs(shortfall) > _ERRORS * noise
    unsupported = max(float(rows.untried.mean()), shortfall * is_off, unmatched)
    # The share of one heavy row, such as those that most of the variance comes from.
    moments = [float((rows.weight**power).sum()) for power in (1, 2, 3)]
    influence = moments[2] / moments[1] / moments[0] if effective else 1.0
    below, above = (
        _wilson_slack(gap * influence, errors) + unsupported * (most - least)
        for gap in np.abs([value - least, most - value]).tolist()
    )
    slack = (below, above) if effective and most > least else (math.inf, math.inf)
    found = Estimate(value, method, count, effective, float(rows.reward.mean()), errors, slack)
    if most == least:
        return found.doubting(f"every reward in it is {most:g}. Log for longer.")
    if unsupported > MOST_UNSUPPORTED:
        return found.doubting(
            f"about {unsupported:.0%} of the policy's decisions are ones that the log's policy "
            "never makes, or all but never. Log with more exploration, as with `greedy=False`."
        )
    if is_off and -shortfall > MOST_UNSUPPORTED:
        return found.doubting(
            f"the weights average {1 - shortfall:.2f}, where true propensities would give 1. Each "
            "must be the chance that the logged action had in that very row."
        )
    if effective < FEWEST_EFFECTIVE_ROWS:
        return found.doubting(
            f"its {count:,} rows count as only {effective:.0f} of the policy's own decisions. Log "
            "for longer, or with more exploration."
        )
    return found


def _wilson_slack(step: float, errors: np.ndarray) -> float:
    """Returns what Wilson's interval adds, if one more rare reward would move the value by `step`.

    Without it, a log with few clicks has an interval that is too narrow, and with none no width.
    """
    half = student_quantile(max(len(errors) - 1, 1)) ** 2 * step / 2
    usual = reach(errors)
    return half + math.hypot(usual, half) - usual if math.isfinite(usual) else math.inf
