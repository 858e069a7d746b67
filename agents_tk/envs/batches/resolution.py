"""Noticing a value that varies in the env, and not in the float32 that networks compute in."""

from typing import Any

import numpy as np

REWARD = "reward"
# A verdict takes two windows, each of at least so many rows and so many steps.
_WINDOW_ROWS, _WINDOW_STEPS = 2048, 64
# Less than this, in itself or as a share of a float's size, is a solver's noise or rounding.
_NOISE, _ROUNDING = 1e-3, 1e-12
# A value that has settled covers this share of its range in each of two windows, and crosses this
# share between two samples. A drift or a random walk, which is only starting, does not.
_COVERED, _CROSSED = 0.75, 1 / 3
# A smooth one has settled once its range has not grown in the second half of so many windows.
_PATIENCE = 16
# Statistics square a value, and the square of a smaller one is 0 in float32.
_TINY = 1e-18

_Range = tuple[np.ndarray, np.ndarray]


class Resolution:
    """Follows the range of each element of some arrays, over a sample of a batch's steps."""

    def __init__(self, num_envs: int) -> None:
        self.window = max(_WINDOW_STEPS, -(-_WINDOW_ROWS // num_envs))
        self._steps = 0
        self._courses: dict[str, _Course] = {}

    def add(self, name: str, rows: np.ndarray, valid: np.ndarray | None = None) -> None:
        """Takes in a row for each env, in the dtype that the env gave."""
        if rows.dtype.itemsize < (8 if rows.dtype.kind == "f" else 4):
            return
        rows = rows.astype(np.int64) if rows.dtype.kind == "u" else rows
        course = self._courses.get(name)
        if valid is not None and not valid.all():
            if not valid.any():
                return
            others = course.last if course else rows[valid.argmax()]
            rows = np.where(valid.reshape(-1, *[1] * (rows.ndim - 1)), rows, others)
        if not course:
            course = self._courses[name] = _Course(rows)
        course.add(rows)

    def advance(self) -> None:
        """Counts a step. Raises if an element has settled in a range that float32 blurs."""
        self._steps += 1
        if self._steps % self.window == 0:
            for name, course in self._courses.items():
                if (lost := course.settle() & _lost(course.ever)).any():
                    index = tuple(np.argwhere(lost)[0].tolist())
                    raise ValueError(_message(name, course.ever, index))

    def has_doubts(self) -> bool:
        """Whether any element would be refused if it settled where it is."""
        return any(_lost(_joined(x.now, x.ever)).any() for x in self._courses.values())


class _Course:
    """What one array has done."""

    def __init__(self, rows: np.ndarray) -> None:
        self.last = rows
        self.now: _Range | None = None
        self.ever: _Range = rows.min(axis=0), rows.max(axis=0)
        self._windows = 0
        self._jump = self._earlier_span = self._halfway_span = np.zeros(rows.shape[1:])

    def add(self, rows: np.ndarray) -> None:
        self.now = _joined(self.now, (rows.min(axis=0), rows.max(axis=0)))
        self._jump = np.maximum(self._jump, np.abs(rows - self.last).max(axis=0))
        self.last = rows.copy()

    def settle(self) -> np.ndarray:
        """Ends a window, and returns which elements have settled."""
        latest = _span(self.now) if self.now else 0 * self._jump
        self.ever, self.now = _joined(self.now, self.ever), None
        span, covered = _span(self.ever), np.minimum(latest, self._earlier_span)
        self._earlier_span, self._windows = latest, self._windows + 1
        is_lively = self._jump >= _CROSSED * span
        if self._windows.bit_count() == 1:
            is_lively |= (self._windows >= _PATIENCE) & (span <= 1.01 * self._halfway_span)
            self._halfway_span = span
        return is_lively & (covered >= _COVERED * span)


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
            f"{found}, whose square is 0 in the float32 that networks compute in. Have the env "
            "or a wrapper multiply it by a fixed number, to bring it near 1."
        )
    return (
        f"{found}, where the float32 that networks compute in has steps of "
        f"{np.spacing(np.float32(size)):g}, so its changes are lost. Have the env or a wrapper "
        f"subtract a fixed number from it, such as {(low + high) / 2:.0f}."
    )
