"""What each element of the observation was like in training, for `drift` to hold a log against."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from exporters.formats.specs import ArraySpec, Nest, named_leaves
from exporters.formats.versioned import StoredFormat, reading

FORMAT = StoredFormat("input statistics", 1)
STATISTICS_FILE = Path("assets", "input_statistics.json")
FEWEST_ROWS = 30
_MOST_ELEMENTS = 1024
_FEWEST_KEPT, MOST_KEPT, _MOST_VALUES = 256, 2048, 2**16

# For each leaf by its path, an array of `[rows, elements]`.
Columns = Mapping[str, np.ndarray]
# For each element by its name: `rows`, and either `shares` or the figures of a number.
Statistics = dict[str, dict[str, Any]]


def as_columns(batch: np.ndarray) -> np.ndarray:
    """Flattens each row. A large one, such as an image, gives the mean of each channel."""
    if math.prod(batch.shape[1:]) > _MOST_ELEMENTS:
        channels = 1 + int(np.argmin(batch.shape[1:])) if batch.ndim > 2 else None
        axes = tuple(axis for axis in range(1, batch.ndim) if axis != channels)
        batch = batch.mean(axes, float).astype(np.float32)
    return batch.reshape(len(batch), math.prod(batch.shape[1:]))


def elements(spec: Nest, columns: Columns) -> Iterator[tuple[str, ArraySpec | None, np.ndarray]]:
    """Yields each element's name, its spec if it is a category, and its values."""
    leaf: ArraySpec
    for path, leaf in named_leaves(spec, "observation"):
        values, is_whole = columns[path], math.prod(leaf.shape) <= _MOST_ELEMENTS
        names = [f"{path}, mean of channel {index}" for index in range(values.shape[1])]
        if is_whole:
            names = [f"{path}{list(index) or ''}" for index in np.ndindex(leaf.shape)]
        is_category = is_whole and (leaf.categorical or leaf.categories or leaf.dtype == bool)
        for name, x in zip(names, values.T, strict=True):
            yield name, leaf if is_category else None, x


def summarize(spec: Nest, columns: Columns) -> Statistics:
    """Returns figures of each element by itself. Too few rows give none."""
    found: Statistics = {}
    for name, category, values in elements(spec, columns) if columns else ():
        if len(values) < FEWEST_ROWS:
            break
        found[name] = {"rows": len(values)}
        if category:
            kinds, counts = np.unique(values.astype(np.int64), return_counts=True)
            found[name]["shares"] = dict(zip(map(str, kinds), counts / len(values), strict=True))
        else:
            values = values.astype(float)
            found[name] |= {"mean": values.mean(), "deviation": values.std()}
            # The ends are values that were seen, so that none of those counts as outside.
            low = np.quantile(values, [0.01, 0.25], method="lower")
            high = np.quantile(values, [0.75, 0.99], method="higher")
            found[name]["percentiles"] = [*low, *high]
    return found


def write_statistics(folder: Path, statistics: Statistics) -> None:
    """Writes any into a version folder."""
    if statistics:
        (folder / STATISTICS_FILE).parent.mkdir(exist_ok=True)
        (folder / STATISTICS_FILE).write_text(json.dumps(FORMAT.header() | {"inputs": statistics}))


def read_statistics(folder: Path) -> Statistics:
    """Returns a version folder's, if it has any."""
    if not (path := folder / STATISTICS_FILE).exists():
        return {}
    with reading(path, way_out := "Export the policy again."):
        return FORMAT.read(path, way_out)["inputs"]


class Reservoir:
    """Rows from all of training, in which a step's weight grows with its number.

    The last steps are most like what the trained policy will meet, and the first show how far
    things can go.

    Attributes:
        columns: The rows, in the bare env's units.
        steps: How many steps they stand for.
    """

    def __init__(self) -> None:
        self.columns: dict[str, np.ndarray] = {}
        self.steps = 0

    def add(self, new: Columns, steps: int) -> None:
        """Takes rows in random order, which stand for this many further steps."""
        offered, held = (min(map(len, x.values()), default=0) for x in (new, self.columns))
        if not (offered and steps):
            return
        width = sum(x.shape[1] for x in new.values())
        size = min(max(_MOST_VALUES // max(width, 1), _FEWEST_KEPT), MOST_KEPT)
        share = 1 - (self.steps / (self.steps + steps)) ** 2
        self.steps += steps
        generator = np.random.default_rng(self.steps)
        taken = min(offered, int(share * size + generator.random()))
        count = min(held, size - taken, round(offered * (1 - share) / share))
        kept = generator.permutation(held)[:count]
        self.columns = {
            name: np.concatenate([self.columns.get(name, x[:0])[kept], x[:taken]])
            for name, x in new.items()
        }
