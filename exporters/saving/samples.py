"""Inputs to check an export on: a few from training, and synthetic ones that resemble them."""

from pathlib import Path
from typing import Any

import numpy as np

from exporters.formats.arrays import LARGEST_FLOAT, from_places
from exporters.formats.specs import ArraySpec, PolicySpec
from exporters.runtime.interface import Arrays, input_specs

ROWS = 32
# Under assets/, for whoever converts the export. Training's own rows never leave the agent.
RANGES_FILE = Path("assets", "typical_ranges.npz")
# With fewer rows, a range would tell nothing of the variance, and too much of each row.
_FEWEST_FOR_RANGES = 4
_LARGEST = 0.99 * LARGEST_FLOAT


class ObservationSample:
    """The latest few observations and masks that a policy was trained on.

    Attributes:
        rows: Arrays by the names of a signature's inputs, with each category as its place. Empty
            before any training.
    """

    def __init__(self, rows: Arrays | None = None) -> None:
        self.rows = dict(rows or {})

    def add(self, rows: Arrays) -> None:
        """Keeps these, and forgets the oldest."""
        self.rows = {
            name: np.concatenate([x[:ROWS], self.rows.get(name, x[:0])])[:ROWS].copy()
            for name, x in rows.items()
        }

    def ranges(self) -> Arrays:
        """Returns the `[2, ...]` low and high ends of each float input's usual values."""
        return {
            name: x.mean(0, float) + np.multiply.outer([-2, 2], x.std(0, float))
            for name, x in self.rows.items()
            if x.dtype.kind == "f" and len(x) >= _FEWEST_FOR_RANGES
        }

    def as_inputs(self, spec: PolicySpec) -> Arrays:
        """Returns the rows as whole inputs of a signature, each at the start of an episode."""
        count = min(map(len, self.rows.values()), default=0)
        return {
            name: from_places(leaf, self.rows[name])
            if name in self.rows
            else np.zeros((count, *leaf.shape), leaf.dtype)
            for name, leaf in input_specs(spec)
        }


def make_inputs(spec: PolicySpec, ranges: Arrays | None = None) -> Arrays:
    """Returns the same legal, varied inputs each time, from within any `ranges`."""
    generator, ranges = np.random.default_rng(0), ranges or {}
    return {name: _draw(leaf, ranges.get(name), generator) for name, leaf in input_specs(spec)}


def write_ranges(folder: Path, ranges: Arrays) -> None:
    """Writes any ranges into a version folder."""
    if ranges:
        (folder / RANGES_FILE).parent.mkdir(exist_ok=True)
        arrays = {name: x.astype(np.float32) for name, x in ranges.items()}
        np.savez_compressed(folder / RANGES_FILE, **arrays)  # type: ignore[arg-type]


def read_ranges(folder: Path) -> Arrays:
    """Returns a version folder's ranges, if it has any."""
    if not (folder / RANGES_FILE).exists():
        return {}
    with np.load(folder / RANGES_FILE, allow_pickle=False) as file:
        return dict(file)


def _draw(spec: ArraySpec, usual: Any, generator: np.random.Generator) -> np.ndarray:
    shape = (ROWS, *spec.shape)
    if spec.categories:
        return from_places(spec, generator.integers(len(spec.categories), size=shape))
    if spec.is_text:
        return np.full(shape, "", object)
    if spec.dtype.kind == "b":
        flags = generator.random(shape) < 0.75
        flags[0] = True
        return flags
    low, high = spec.minimum.astype(float), spec.maximum.astype(float)
    if usual is None:
        # A very wide range is no guide to real values, so those lie near 0 or the nearest bound.
        is_narrow, center = high - low < 1e6, np.clip(0, low, high)
        usual = np.where(is_narrow, low, center - 2), np.where(is_narrow, high, center + 2)
    if spec.dtype.kind == "f":
        low, high = np.maximum(low, -_LARGEST), np.minimum(high, _LARGEST)
    values = generator.uniform(np.clip(usual[0], low, high), np.clip(usual[1], low, high), shape)
    return (values if spec.dtype.kind == "f" else values.round()).astype(spec.dtype)
