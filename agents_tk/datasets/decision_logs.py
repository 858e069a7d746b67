"""The logs of a served policy's clients, as one more kind of table."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from agents_tk.core.specs import PER_ARM
from agents_tk.datasets.columns import Columns
from agents_tk.datasets.sources import ROWS_A_CHUNK, Chunk, Source, flattened
from exporters.formats.decisions import ID, read_decisions
from exporters.formats.versioned import DAMAGE, VERSION_KEY

_OBSERVATION, _ACTION = "observation", "action"
# The key of a line that each role is read from.
_KEYS = {x: x for x in ("reward", "episode", "terminated", "truncated", "action_mask")} | {
    "propensity": "probability"
}
_BYTES_TO_LOOK_AT, _LINES_TO_LOOK_AT = 2**20, 5


def is_decision_log(path: Path) -> bool:
    """Whether one of its first lines is a client's. The very first may have been cut short."""
    return any({VERSION_KEY, ID, "time"} <= x.keys() for x in _objects(path, _LINES_TO_LOOK_AT))


def _objects(path: Path, most: int | None = None) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        for line in itertools.islice(
            iter(lambda: file.readline(64 * _BYTES_TO_LOOK_AT), b""), most
        ):
            with contextlib.suppress(*DAMAGE):
                yield dict(json.loads(line).items())


class DecisionLogs(Source):
    """Several are read as one, since a reward may be logged after its file has been rotated."""

    is_served = True

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths, self.name = paths, ", ".join(f"'{path}'" for path in paths)
        with paths[0].open("rb") as file:
            head = file.read(_BYTES_TO_LOOK_AT)
        size = sum(path.stat().st_size for path in paths)
        self.rows = head.count(b'"observation"') * size // len(head)
        self._first = next(read_decisions(*paths), {})
        if not self._first:
            raise ValueError(f"{self.name} has no decisions yet.")
        self._actions = list(self._columns([self._first], [_ACTION]))
        self._observed = {
            path.removeprefix(f"{_OBSERVATION}/"): path
            for path in self._columns([self._first], [_OBSERVATION])
        }
        self.header = list(self._observed)

    def own_columns(self, given: Columns) -> Columns:
        """Returns what the log says of itself, with the options that still apply."""
        observation = given.observation or tuple(self.header)
        roles: dict[str, Any] = {
            role: role if key in self._first else None for role, key in _KEYS.items()
        }
        return dataclasses.replace(
            given,
            observation=observation + (PER_ARM,) * (PER_ARM in {*self.header} - {*observation}),
            action=tuple(path.removeprefix(f"{_ACTION}/") for path in self._actions),
            per_arm=(),
            **roles,
        )

    def find(self, role: str, wanted: str) -> str:
        if role == _ACTION:
            return _ACTION if self._actions == [_ACTION] else f"{_ACTION}/{wanted}"
        return _KEYS[role] if role in _KEYS else self._observed[super().find(role, wanted)]

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        lines, keys = read_decisions(*self._paths), {name.partition("/")[0] for name in names}
        firsts = {
            next((x.get(ID) for x in _objects(path) if _OBSERVATION in x), None)
            for path in self._paths
        }
        self._starts, done = [0], 0
        while some := list(itertools.islice(lines, ROWS_A_CHUNK)):
            self._starts += [i for i, x in enumerate(some, done) if i and x[ID] in firsts]
            done += len(some)
            columns = self._columns(some, sorted(keys))
            yield {name: columns.get(name, pa.nulls(len(some))) for name in names}

    def file_starts(self) -> list[int]:
        return self._starts

    def place(self, record: int) -> str:
        decision = next(itertools.islice(read_decisions(*self._paths), record, None))[ID]
        for path in self._paths:
            with path.open(encoding="utf-8", errors="replace") as file:
                for number, line in enumerate(file, 1):
                    if decision in line:
                        return f"line {number}" + f" of '{path}'" * (len(self._paths) > 1)
        return f"the decision {decision}"

    def _columns(self, lines: list[dict[str, Any]], keys: Sequence[str]) -> dict[str, Any]:
        try:
            return dict(flattened((key, pa.array([x.get(key) for x in lines])) for key in keys))
        except pa.ArrowException as error:
            raise ValueError(
                f"{self.name} has decisions whose observations or actions are of different kinds "
                f"({error}). Give the log of one policy, whose observation is a dict or an array."
            ) from None
