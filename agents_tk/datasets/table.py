"""The wanted columns of some sources, end to end, held as compactly as they can be."""

import bisect
import collections
import contextlib
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from agents_tk.core import host
from agents_tk.datasets import numerals
from agents_tk.datasets.sources import Source

# Reading takes this many times the size of the arrays.
_HEADROOM = 3
_DEEPEST_LIST = 4


class Key(NamedTuple):
    """A column as the user has named it, and the argument that did."""

    role: str
    name: str


class Table:
    """Each column is a list of parts: NumPy numbers or flags, or else Arrow texts or lists.

    Args:
        sources: Whose rows follow each other.
        keys: The columns to read. A record in which they are all empty is no row.
        as_text: Those whose cells must keep their spelling.
        decimal: The decimal mark, if the user has given it.

    Attributes:
        types: The Arrow types that each column has had in typed sources.
        is_served: Whether all its rows are a served policy's.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        keys: Sequence[Key],
        as_text: Collection[Key],
        decimal: str | None,
    ) -> None:
        self.sources, self.decimal = sources, decimal
        self.name = ", ".join(source.name for source in sources)
        self._names = [{key: source.find(*key) for key in keys} for source in sources]
        self.parts: dict[Key, list[Any]] = {key: [] for key in keys}
        self.types: dict[Key, set[Any]] = collections.defaultdict(set)
        self._kept: list[list[np.ndarray]] = []
        self._ends: list[int] = []
        self._has_points: set[Source] = set()
        self._first_parts: dict[Source, list[Any]] = {}
        self._shown_mark = functools.cache(self._find_mark)
        self.is_served = all(source.is_served for source in sources)
        self.rows = 0
        self.require_room(sum(source.rows for source in sources), 4 * len(keys))
        for source, names in zip(sources, self._names, strict=True):
            self._kept.append([])
            for chunk in source.chunks(list(dict.fromkeys(names.values()))):
                self._add(source, {key: chunk[name] for key, name in names.items()}, as_text)
            self._ends.append(self.rows)
        if not self.rows:
            raise ValueError(f"{self.name} has no rows below its header.")

    def texts(self, key: Key) -> Any:
        """Returns a column's cells as they are written, with "" for an empty one."""
        parts = self.parts[key]
        if not all(isinstance(x, pa.Array) for x in parts):  # Its first rows passed for numbers.
            parts = list(self._read_again(key))
        if any(_is_list(x.type) for x in parts):
            raise ValueError(
                f"The column {key.name!r} of {self.name} holds lists, so it is no category."
            )
        return pa.chunked_array([x.cast(pa.string()) for x in parts], pa.string())

    def fault(self, key: Key, row: int, problem: str) -> ValueError:
        """Returns the error for a cell, with its line and its column."""
        index = bisect.bisect_right(self._ends, row)
        source, row = self.sources[index], row - ([0, *self._ends][index])
        place = source.place(int(np.flatnonzero(np.concatenate(self._kept[index]))[row]))
        return ValueError(f"{source.name}, {place}, column {key.name!r}: {problem}")

    def sizes(self) -> list[int]:
        """Returns how many rows each file has given."""
        pairs = zip(self.sources, [0, *self._ends], strict=False)
        starts = {start + x for source, start in pairs for x in source.file_starts()}
        return np.diff(sorted({*starts, self.rows})).tolist()

    def source_of(self, row: int) -> Source:
        """Returns the source that a row is from."""
        return self.sources[bisect.bisect_right(self._ends, row)]

    def decimal_mark(self, texts: Any, source: Source) -> str | None:
        """Returns the mark of some texts: the user's, or that which their source or they prove."""
        own = (mark for mark in ".," if numerals.proves(texts, mark))
        return self.decimal or self._shown_mark(source) or next(own, None)

    def _find_mark(self, source: Source) -> str | None:
        """Categories may have any marks, so only the columns that look like numbers count."""
        if source in self._has_points:
            return "."
        votes = collections.Counter[str]()
        for part in self._first_parts[source]:
            if isinstance(part, pa.Array) and not _is_list(part.type):
                texts = part.cast(pa.string())
                if numerals.matching(texts, numerals.LOOKS_LIKE_A_NUMBER).mean() > 0.5:
                    votes.update(mark for mark in ".," if numerals.proves(texts, mark))
        return votes.most_common(1)[0][0] if votes else None

    def _add(self, source: Source, chunk: dict[Key, Any], as_text: Collection[Key]) -> None:
        chunk = {key: _tidied(column) for key, column in chunk.items()}
        is_kept = np.zeros(len(next(iter(chunk.values()))), bool)
        for column in chunk.values():
            if not is_kept.all():
                is_text = column.type == pa.string()
                is_kept |= np.asarray(pc.not_equal(column, "") if is_text else column.is_valid())
        self._kept[-1].append(is_kept)
        if not (count := int(is_kept.sum())):
            return
        for key, column in chunk.items():
            column = column if count == len(is_kept) else column.filter(is_kept)
            if source.is_typed and column.null_count < count:
                self.types[key].add(column.type)
            self.parts[key].append(self._compact(source, key, column, key in as_text))
        self._first_parts.setdefault(source, [parts[-1] for parts in self.parts.values()])
        self.rows += count
        row_bytes = math.ceil(sum(parts[-1].nbytes for parts in self.parts.values()) / count)
        # A compressed file does not tell its size, so this is asked again as it is read.
        rows = max(sum(x.rows for x in self.sources), 2 * self.rows * (self.rows > source.rows))
        if self.rows == count or len(self._kept[-1]) % 16 == 0:
            self.require_room(rows, row_bytes, self.rows * row_bytes)

    def _compact(self, source: Source, key: Key, column: Any, keeps_text: bool) -> Any:
        if _is_list(column.type):
            return column if keeps_text else self.array(key, column, self.rows)
        if pa.types.is_boolean(column.type) and not (keeps_text or column.null_count):
            return np.asarray(column)
        if _is_number(column.type) and not keeps_text:
            return column.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False).copy()
        texts = _as_text(column)
        if keeps_text:
            return texts
        if not source.is_typed and self.decimal != ",":
            values = numerals.plain(texts, source.has_commas_free and not self.decimal)
            if values is not None:
                if (values > np.floor(values)).any():
                    self._has_points.add(source)
                with np.errstate(over="ignore"):
                    return values.astype(np.float32)
        return min(texts, texts.dictionary_encode(), key=lambda x: x.nbytes)

    def array(self, key: Key, column: Any, start: int) -> np.ndarray:
        """Returns the lists of the rows from `start` on. All must be numbers, of one shape."""
        shape, values = [len(column)], column
        while _is_list(values.type) and len(shape) <= _DEEPEST_LIST:
            lengths = pc.list_value_length(values).fill_null(0).to_numpy()
            if (is_odd := (lengths != lengths[0]) | (lengths == 0)).any():
                row = start + int(is_odd.argmax()) // math.prod(shape[1:])
                raise self.fault(key, row, "its list is empty, or not as long as those before.")
            shape, values = [*shape, int(lengths[0])], values.flatten()
        if not _is_number(values.type):
            raise ValueError(
                f"The lists in the column {key.name!r} of {self.name} must hold numbers."
            )
        return values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False).reshape(shape)

    def _read_again(self, key: Key) -> Iterator[Any]:
        for source, names, kept in zip(self.sources, self._names, self._kept, strict=True):
            for chunk, is_kept in zip(source.chunks([names[key]]), kept, strict=False):
                column = _tidied(chunk[names[key]]).filter(is_kept)
                yield column if _is_list(column.type) else _as_text(column)

    def require_room(self, rows: int, row_bytes: int, taken: int = 0) -> None:
        """Raises unless such arrays can be made. The host's own refusal would come as a kill."""
        needed, free = _HEADROOM * rows * row_bytes, host.free_host_bytes() + taken
        if needed > free:
            raise ValueError(
                f"{self.name} has about {rows:,} rows, which need {needed / 1e9:,.1f} GB of memory "
                f"to read, and {free / 1e9:,.1f} GB is free. Name fewer columns, or give a part of "
                f"the table with under {free // (_HEADROOM * row_bytes):,} rows."
            )


def _tidied(column: Any) -> Any:
    """Returns one array, whose texts have no spaces around them."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    kind = column.type
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind) or kind == pa.string_view()
    return _as_text(column) if is_text else column


def _as_text(column: Any) -> Any:
    if pa.types.is_floating(column.type):  # pandas makes floats of ids that have a gap.
        with contextlib.suppress(pa.ArrowInvalid):
            column = column.cast(pa.int64())
    return pc.utf8_trim_whitespace(column.cast(pa.string())).fill_null("")


def _is_list(kind: Any) -> bool:
    return (
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    )


def _is_number(kind: Any) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(test(kind) for test in (*tests, pa.types.is_null))
