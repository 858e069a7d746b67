"""Noticing a value that varies in the env, and not in the float32 that networks compute in."""

from typing import Any

import numpy as np

REWARD = "reward"
# A verdict takes two windows, each of at least so many rows and so many steps.
_WINDOW_ROWS, _WINDOW_STEPS = 2048, 64
# Less than this, in itself or as a share of a float's size, is a solver's noise or rounding.
_NOISE, _ROUNDING = 1e-3, 1e-12
# A value that is still spreading out covers less of its range than this in one of two windows.
_SETTLED = 0.75
_TINY = float(np.finfo(np.float32).tiny)

_Range = tuple[np.ndarray, np.ndarray]


class Resolution:
    """Follows the range of each element of some arrays, over a sample of a batch's steps."""

    def __init__(self, num_envs: int) -> None:
        self.window = max(_WINDOW_STEPS, -(-_WINDOW_ROWS // num_envs))
        self._steps = 0
        self._now: dict[str, _Range] = {}
        self._before: dict[str, _Range] = {}
        self._ever: dict[str, _Range] = {}

    def add(self, name: str, rows: np.ndarray) -> None:
        """Takes in some rows, in the dtype that the env gave."""
        if len(rows) and rows.dtype.itemsize >= (8 if rows.dtype.kind == "f" else 4):
            self._now[name] = _joined(self._now.get(name), (rows.min(axis=0), rows.max(axis=0)))

    def advance(self) -> None:
        """Counts a step. Raises if an element has settled in a range that float32 blurs."""
        self._steps += 1
        if self._steps % self.window:
            return
        now, before, self._now, self._before = self._now, self._before, {}, self._now
        for name, latest in now.items():
            ever = self._ever[name] = _joined(self._ever.get(name), latest)
            if name in before:
                covered = np.minimum(_span(latest), _span(before[name]))
                if (lost := _lost(ever) & (covered >= _SETTLED * _span(ever))).any():
                    raise ValueError(_message(name, ever, tuple(np.argwhere(lost)[0].tolist())))

    def has_doubts(self) -> bool:
        """Whether any element would be refused if it went on as it has."""
        names = self._now.keys() | self._ever.keys()
        ranges = (_joined(self._now.get(x), self._ever.get(x) or self._now[x]) for x in names)
        return any(_lost(each).any() for each in ranges)


def _joined(one: _Range | None, other: _Range) -> _Range:
    return (np.minimum(one[0], other[0]), np.maximum(one[1], other[1])) if one else other


def _span(ends: _Range) -> np.ndarray:
    return np.subtract(ends[1], ends[0]).astype(float)


def _size(ends: _Range) -> np.ndarray:
    return np.maximum(*(np.abs(np.asarray(end, float)) for end in ends))


def _lost(ends: _Range) -> np.ndarray:
    span, size = _span(ends), _size(ends)
    rounding = _ROUNDING * size * (ends[0].dtype.kind == "f")
    is_rounded = np.any([end.astype(np.float32).astype(end.dtype) != end for end in ends], axis=0)
    is_blurred = is_rounded & (span < 2 * np.spacing(size.astype(np.float32)))
    # Beside elements that vary, one that underflows is a decayed or a distant quantity.
    underflows = (span > 0) & (size[span > 0] < _TINY).all()
    return (is_blurred & (span >= np.maximum(_NOISE, rounding))) | underflows


def _message(name: str, ends: _Range, index: tuple[int, ...]) -> str:
    low, high = (np.asarray(end)[index].item() for end in ends)
    size: Any = max(abs(low), abs(high))
    found = f"`{name}{list(index) if index else ''}` stays between {low} and {high}"
    if size < _TINY:
        return (
            f"{found}, which is 0 in the float32 that networks compute in. Have the env or a "
            "wrapper multiply it by a fixed number, to bring it near 1."
        )
    return (
        f"{found}, where the float32 that networks compute in has steps of "
        f"{np.spacing(np.float32(size)):g}, so its changes are lost. Have the env or a wrapper "
        f"subtract a fixed number from it, such as {(low + high) / 2:.0f}."
    )
