"""Where a dataset's steps have come from, so that those a policy has trained on are known again.

A log grows, its rewards come late, and it is read with other files or by other columns. So each
source is known by its actions and its first observations alone, and each step by its place there.
"""

import functools
import hashlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from agents_tk.core.specs import EnvSpec
from agents_tk.core.types import Nest
from agents_tk.datasets.columns import plain_name
from exporters.formats.specs import named_leaves

_FIRST_ROWS, _MOST_COLUMNS = 256, 16
_ACTION = "action"


class Trace:
    """What tells one source from any other, as a number for each of its records."""

    def __init__(self, actions: np.ndarray, columns: Mapping[str, np.ndarray]) -> None:
        self.actions, self._heads = actions, {_ACTION: actions[:_FIRST_ROWS], **columns}
        self._digests = functools.cache(self._digests_of)

    def mark(self) -> dict[str, Any]:
        """Returns it as plain values, from which no row can be read."""
        count = len(self.actions)
        return {
            "rows": count,
            "all": _digest(self.actions),
            "first": self._digests(min(count, _FIRST_ROWS)),
        }

    def begins_as(self, mark: Mapping[str, Any]) -> bool:
        """Whether it is the marked source, as far as the columns that both have can tell."""
        ours, theirs = self._digests(min(mark["rows"], _FIRST_ROWS)), mark["first"]
        if ours[_ACTION] != theirs[_ACTION]:
            return False
        return all(ours[name] == theirs[name] for name in ours.keys() & theirs.keys())

    def has_only_grown(self, mark: Mapping[str, Any]) -> bool:
        """Whether the marked records are all still in their places."""
        return _digest(self.actions[: mark["rows"]]) == mark["all"]

    def _digests_of(self, count: int) -> dict[str, str]:
        return {name: _digest(x[:count]) for name, x in self._heads.items()}


class Origins(NamedTuple):
    """For each step, the number of its source, and that of its record there."""

    source: np.ndarray
    record: np.ndarray
    traces: Sequence[Trace]

    @classmethod
    def of(cls, spec: EnvSpec, observation: Nest, action: Nest, sizes: Sequence[int]) -> "Origins":
        """Takes the steps in the order of their sources, which have these `sizes`."""
        ends, traces = np.cumsum(sizes), []
        actions = sum(
            _numbers(spec.action, action, slice(None)).values(), np.zeros(ends[-1], np.float32)
        )
        for start, end in zip(ends - sizes, ends, strict=True):
            heads = _numbers(
                spec.observation, observation, slice(start, min(end, start + _FIRST_ROWS))
            )
            traces.append(Trace(actions[start:end], dict(list(heads.items())[:_MOST_COLUMNS])))
        source = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        return cls(source, (np.arange(ends[-1]) - (ends - sizes)[source]).astype(np.int32), traces)

    def take(self, rows: np.ndarray) -> "Origins":
        """Returns those of some steps."""
        return self._replace(source=self.source[rows], record=self.record[rows])

    def find(self, marks: Sequence[Mapping[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
        """Returns which steps are of marked sources, and which of ones that have been edited."""
        known, is_edited = np.zeros(len(self.traces), int), np.zeros(len(self.traces), bool)
        for number, trace in enumerate(self.traces):
            for mark in filter(trace.begins_as, marks):
                known[number] = max(known[number], mark["rows"])
                is_edited[number] |= not trace.has_only_grown(mark)
        return self.record < known[self.source], is_edited[self.source]


def _numbers(spec: Nest, nest: Nest, rows: slice) -> dict[str, np.ndarray]:
    """A category counts by its name, since a longer log may have more of them."""
    found = {}
    for (path, leaf), (_, values) in zip(
        named_leaves(spec, "/"), named_leaves(nest, ""), strict=True
    ):
        values = values[rows]
        if leaf.categories:
            values = np.array(list(map(_number, leaf.categories)))[values]
        found[plain_name(path)] = np.nan_to_num(values).sum(
            tuple(range(1, values.ndim)), np.float32
        )
    return found


def _number(category: Any) -> float:
    """An id is its own number, as it is where it has been read as one."""
    return category if isinstance(category, int) else zlib.crc32(category.encode()) % 2**20


def _digest(values: np.ndarray) -> str:
    return hashlib.sha256(values.tobytes()).hexdigest()[:12]
