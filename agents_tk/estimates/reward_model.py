"""The model of rewards that a doubly robust estimate corrects."""

import numpy as np

from agents_tk.datasets.dataset import Dataset, choice_names, stream
from agents_tk.estimates.features import observation_reader

_FOLDS, _MOST_ROWS = 2, 2**17
_RIDGES = 10.0 ** np.arange(-1, 7)


class RewardModel:
    """A ridge regression for each action. No row is predicted by a fit that has seen it.

    So it need not be right: a poor one costs the estimate precision, and gives it no bias.

    Attributes:
        fold: For each of the log's steps, 0 or 1.
    """

    def __init__(self, data: Dataset) -> None:
        self._vectors = observation_reader(data)
        generator = stream("folds")
        self.fold = generator.integers(_FOLDS, size=len(data.steps.first))
        rows = generator.permutation(data.rows)[:_MOST_ROWS]
        terms = self._terms(rows)
        arm, reward = data.steps.action[rows] - data.spec.action.minimum, data.steps.reward[rows]
        shape = _FOLDS, len(choice_names(data.spec.action)), terms.shape[1]
        solutions, errors = np.zeros((len(_RIDGES), *shape), np.float32), np.zeros(len(_RIDGES))
        self._means = np.zeros(_FOLDS)
        order = np.argsort(arm, kind="stable")
        for fold in range(_FOLDS):
            is_held = self.fold[rows] == fold
            self._means[fold] = mean = reward[~is_held].sum() / max((~is_held).sum(), 1)
            for own in np.split(order, np.flatnonzero(np.diff(arm[order])) + 1):
                fitted, held = own[~is_held[own]], own[is_held[own]]
                if len(fitted):
                    left, sizes, right = np.linalg.svd(terms[fitted], full_matrices=False)
                    shrunk = (
                        sizes / (sizes**2 + _RIDGES[:, None]) * ((reward[fitted] - mean) @ left)
                    )
                    solutions[:, fold, arm[own[0]]] = found = shrunk @ right
                    errors += np.square(found @ terms[held].T + mean - reward[held]).sum(1)
        self._coefficients = solutions[errors.argmin()]

    def predict(self, rows: np.ndarray) -> np.ndarray:
        """Returns the `[rows, actions]` rewards."""
        by_fold = self._terms(rows) @ self._coefficients.swapaxes(1, 2) + self._means[:, None, None]
        return by_fold[self.fold[rows], np.arange(len(rows))]

    def _terms(self, rows: np.ndarray) -> np.ndarray:
        # Large, so that an action's own mean is shrunk less than its slopes.
        return np.pad(self._vectors(rows), [(0, 0), (1, 0)], constant_values=10)
