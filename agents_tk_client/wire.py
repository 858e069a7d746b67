"""The bytes of a message: a prefix, a table of arrays, a text, and the arrays' data."""

import enum
import math
import re
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

MAGIC, VERSION = b"ATKW", 1
PREFIX = struct.Struct("<4sHHIIQ")
ENTRY = struct.Struct("<64sII6I")
MOST_ARRAYS, MOST_AXES, LONGEST_TEXT, LARGEST_DATA = 4096, 6, 2**20, 2**30
ALIGNMENT = 64
# The code of each is its place, from 1.
DTYPES = tuple(map(np.dtype, ("<f4", "u1", "<i8", "?")))
_NAME = re.compile(r"[\w./-]{1,63}", re.ASCII)


class Kind(enum.IntEnum):
    """What a message is. The last four end the connection."""

    GREETING = 1
    HELLO = 2
    EPISODES = 3
    STOP = 4
    WAITING = 5
    SUCCESS = 6
    COMPLETED = 7
    STOPPED = 8
    TIMEOUT = 9
    UNEXPECTED = 10


class Message(NamedTuple):
    """Its arrays may also be `Scattered`."""

    kind: Kind
    text: str = ""
    arrays: Mapping[str, Any] = {}


class WireError(Exception):
    """A reason to end a connection, with a one-word name that programs can test."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(f"{name}: {message}")
        self.name = name

    def as_message(self) -> Message:
        """Returns what the other side is told."""
        return Message(Kind.TIMEOUT if self.name == "silent" else Kind.UNEXPECTED, str(self)[:4000])


class Scattered:
    """An array that is still in parts, and so can be put together just where it is needed."""

    def __init__(self, parts: list[np.ndarray], rows: list[np.ndarray]) -> None:
        self._parts, self._rows = parts, rows
        self.shape, self.dtype = (sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype

    def copy_to(self, whole: np.ndarray) -> np.ndarray:
        """Writes each part to its rows."""
        for part, rows in zip(self._parts, self._rows, strict=True):
            whole[rows] = part
        return whole

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.copy_to(np.empty(self.shape, dtype or self.dtype))


class Entry(NamedTuple):
    """Where an array lies in the data."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    start: int
    end: int


class Head(NamedTuple):
    """All of a message but its data."""

    kind: Kind
    text: str
    entries: list[Entry]

    @property
    def size(self) -> int:
        """The length of the data."""
        return self.entries[-1].end if self.entries else 0

    def to_bytes(self) -> bytes:
        """Undoes `read_head`."""
        text = self.text.encode(errors="replace")
        parts = [PREFIX.pack(MAGIC, VERSION, self.kind, len(self.entries), len(text), self.size)]
        for name, dtype, shape, *_ in self.entries:
            sizes = (*shape, *[0] * MOST_AXES)[:MOST_AXES]
            parts.append(ENTRY.pack(name.encode(), DTYPES.index(dtype) + 1, len(shape), *sizes))
        return b"".join([*parts, text])

    def arrays_in(self, data: np.ndarray) -> dict[str, np.ndarray]:
        """Returns views of the data's bytes."""
        return {
            name: data[start:end].view(dtype).reshape(shape)
            for name, dtype, shape, start, end in self.entries
        }


def head_of(message: Message) -> Head:
    """Lays out a message, or raises if the other side would refuse it."""
    head = Head(message.kind, message.text, [])
    for name, array in message.arrays.items():
        if array.dtype not in DTYPES:
            names = ", ".join(dtype.name for dtype in DTYPES)
            raise WireError("malformed", f"`{name}` is {array.dtype}. Make it one of {names}.")
        _append(head, name, array.dtype, array.shape)
    _require_within(len(head.entries), len(head.text.encode(errors="replace")), head.size)
    return head


def read_head(read: Callable[[int], bytes], largest_data: int = LARGEST_DATA) -> Head:
    """Decodes a head. `read` returns as many bytes as it is asked for, or raises."""
    if (magic := read(len(MAGIC))) != MAGIC:
        raise WireError("protocol", f"A message must begin with {MAGIC!r}. Received: {magic!r}")
    _, version, kind, count, text_length, size = PREFIX.unpack(magic + read(PREFIX.size - 4))
    if version != VERSION:
        raise WireError(
            "version", f"This side speaks wire format {VERSION}, not {version}. Upgrade the older."
        )
    if not min(Kind) <= kind <= max(Kind):
        raise WireError("malformed", f"There is no kind of message with the number {kind}.")
    _require_within(count, text_length, size, largest_data)
    table = read(count * ENTRY.size)
    head = Head(Kind(kind), read(text_length).decode(errors="replace"), [])
    for padded, code, rank, *sizes in ENTRY.iter_unpack(table):
        name = padded.rstrip(b"\0").decode("latin-1")
        if not 1 <= code <= len(DTYPES) or rank > MOST_AXES:
            raise WireError("malformed", f"{name!r} has the dtype code {code}, and {rank} axes.")
        _append(head, name, DTYPES[code - 1], tuple(sizes[:rank]))
    if len({entry.name for entry in head.entries}) < count:
        raise WireError("malformed", "Two arrays have the same name.")
    if head.size != size:
        raise WireError("malformed", f"The arrays take {head.size} bytes. The prefix says {size}.")
    return head


def _append(head: Head, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> None:
    if not _NAME.fullmatch(name):
        raise WireError("malformed", f"{name!r} is not 1 to 63 letters, digits or any of _./-")
    if 0 in shape or len(shape) > MOST_AXES:
        raise WireError(
            "malformed", f"`{name}` has the shape {shape}. Give it up to {MOST_AXES} axes, none 0."
        )
    start = -(-head.size // ALIGNMENT) * ALIGNMENT
    head.entries.append(Entry(name, dtype, shape, start, start + math.prod(shape) * dtype.itemsize))


def _require_within(count: int, text: int, data: int, largest_data: int = LARGEST_DATA) -> None:
    for found, limit, what in [
        (count, MOST_ARRAYS, "arrays"),
        (text, LONGEST_TEXT, "bytes of text"),
        (data, largest_data, "bytes of data"),
    ]:
        if found > limit:
            raise WireError("too_large", f"A message has {found:,} {what}. The limit is {limit:,}.")
