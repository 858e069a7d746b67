"""Whether a log has tried what a policy would do, near where the policy would do it."""

from collections.abc import Callable

import numpy as np

PROBES, CANDIDATES = 500, 20_000


def lonely_share(
    observed: np.ndarray, count: int, has_match: Callable[[int, np.ndarray], bool]
) -> float:
    """Returns the share of the first rows for which none of the `count` nearest will do.

    `has_match` gets a row's number, and flags for the rows that are near it.
    """
    sizes, count = np.square(observed).sum(1), min(count, len(observed))
    found = []
    for row, distances in enumerate(sizes - 2 * observed[:PROBES] @ observed.T):
        # All that are as near as the furthest, since a table's rows are often equal.
        found.append(
            has_match(row, distances <= np.partition(distances, count - 1)[count - 1] + 1e-4)
        )
    return 1 - float(np.mean(found))
