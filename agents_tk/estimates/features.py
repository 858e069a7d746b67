"""A log's values as plain vectors, for the models that estimates fit."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from agents_tk.datasets.dataset import Dataset, leaves, stream
from exporters.formats.specs import ArraySpec

_MOST_CATEGORIES, _WIDEST = 128, 256
_ROWS_TO_MEASURE, _VALUES_AT_ONCE = 2**15, 2**22
_CLIP = 10.0


class Vectors:
    """Standardises numbers, and makes the commonest categories one-hot.

    A wider result than it allows is projected at random.

    Args:
        specs: Those of some arrays.
        sample: Rows of each, to measure.
    """

    def __init__(self, specs: Sequence[ArraySpec], sample: Sequence[np.ndarray]) -> None:
        self._known: list[list[np.ndarray] | None] = []
        self._moments: list[tuple[np.ndarray, np.ndarray]] = []
        for spec, values in zip(specs, sample, strict=True):
            values = values.reshape(len(values), -1)
            is_category = spec.categorical or spec.categories or spec.is_text
            self._known.append(list(map(_commonest, values.T)) if is_category else None)
            numbers = (
                np.zeros((1, 1)) if is_category else np.ma.masked_invalid(values.astype(float))
            )
            mean, deviation = (np.ma.filled(x, 0) for x in (numbers.mean(0), numbers.std(0)))
            self._moments.append((mean, np.where(deviation > 0, deviation, math.inf)))
        self._projection = None
        if (width := self([x[:1] for x in sample]).shape[1]) > _WIDEST:
            draws = stream("projection").standard_normal((width, _WIDEST), np.float32)
            self._projection = draws / math.sqrt(_WIDEST)

    def __call__(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Returns float32 `[rows, width]`."""
        parts: list[np.ndarray] = []
        for values, known, (mean, deviation) in zip(
            arrays, self._known, self._moments, strict=True
        ):
            values = values.reshape(len(values), -1)
            if known is None:
                parts.append(np.nan_to_num((values - mean) / deviation).clip(-_CLIP, _CLIP))
            else:
                parts += [x[:, None] == kinds for x, kinds in zip(values.T, known, strict=True)]
        joined = np.hstack(parts, dtype=np.float32)
        return joined if self._projection is None else joined @ self._projection


Reader = Callable[[np.ndarray], np.ndarray]


def reader(
    vectors: Vectors, arrays_of: Callable[[np.ndarray], Sequence[np.ndarray]], size: int
) -> Reader:
    """Returns a function from the numbers of any rows to their vectors, `size` at a time."""
    return lambda rows: np.vstack([vectors(arrays_of(x)) for x in in_pieces(rows, size)])


def observation_reader(data: Dataset) -> Reader:
    """Returns a `reader` of a log's observations."""
    specs, arrays = leaves(data.spec.observation), leaves(data.steps.observation)
    sample = sample_of(data.rows, specs)
    vectors = Vectors(specs, [x[sample] for x in arrays])
    return reader(vectors, lambda rows: [x[rows] for x in arrays], rows_at_once(specs))


def sample_of(rows: np.ndarray, specs: Sequence[ArraySpec]) -> np.ndarray:
    """Returns enough of the rows to measure, from all over the log."""
    most = min(_ROWS_TO_MEASURE, 4 * rows_at_once(specs))
    return rows if len(rows) <= most else stream("sample").choice(rows, most, False)


def rows_at_once(specs: Sequence[ArraySpec], more: int = 0) -> int:
    """Returns how many rows of such arrays, and `more` values each, take little memory."""
    width = more + sum(math.prod(x.shape) * max(len(x.categories), 1) for x in specs)
    return min(max(_VALUES_AT_ONCE // width, 16), 4096)


def in_pieces(rows: np.ndarray, size: int) -> list[np.ndarray]:
    """Cuts the rows into pieces of at most this size."""
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _commonest(values: np.ndarray) -> np.ndarray:
    kinds, counts = np.unique(values, return_counts=True)
    return kinds[np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]]
