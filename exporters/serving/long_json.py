"""JSON read a piece at a time, since as Python objects it may take fifty times its length."""

import codecs
import dataclasses
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from exporters.serving.limits import DEEPEST_JSON, invalid

PIECE = 2**18
_SPACE = re.compile(rb"[ \t\r\n]*")
_STEPS = bytes(1 if byte in b"[{" else 255 if byte in b"]}" else 0 for byte in range(256))
_COLON = 2 * DEEPEST_JSON


@dataclasses.dataclass(frozen=True, repr=False)
class _Long:
    """What lies between two brackets, unread."""

    text: bytes
    marks: bytes  # At each comma its depth, and at each colon `_COLON` more than that.
    start: int
    end: int
    depth: int


class LongList(_Long):
    """A list to read with `pieces`."""

    def __repr__(self) -> str:
        return "[...]"


class LongObject(_Long):
    """An object to read with `opened`."""

    def __repr__(self) -> str:
        return "{...}"


def read(text: bytes) -> Any:
    """Checks all of the text, and returns its value, which may be a `LongList` or `LongObject`."""
    start = len(codecs.BOM_UTF8) * text.startswith(codecs.BOM_UTF8)
    value = _value(text, _marks(text), start, len(text), 1)
    _check(value)
    return value


def pieces(value: Any) -> Iterator[Any]:
    """Yields a long list or object as several short ones, and any other value as it is.

    An item that is itself long comes alone, and unread.
    """
    if not isinstance(value, _Long):
        yield value
        return
    text, marks, start, depth = value.text, value.marks, value.start, value.depth
    brackets = b"[]" if isinstance(value, LongList) else b"{}"
    while start <= value.end:
        end = value.end if value.end - start <= PIECE else marks.rfind(depth, start, start + PIECE)
        if end >= 0:
            piece = _loads(brackets[:1] + text[start:end] + brackets[1:], start - 1)
        else:
            end = value.end if (comma := marks.find(depth, start, value.end)) < 0 else comma
            piece = _lone_item(value, start, end)
        if not piece and (start, end) != (value.start, value.end):
            raise _malformed("Expecting value", end)
        yield piece
        start = end + 1


def opened(value: Any, keys: Collection[str]) -> Any:
    """Turns a long object into a dict of those keys, and of one other if it has any."""
    if not isinstance(value, LongObject):
        return value
    wanted: dict[str, Any] = {}
    other: dict[str, Any] = {}
    for piece in pieces(value):
        wanted |= {key: piece.pop(key) for key in keys if key in piece}
        other = other or dict.fromkeys(list(piece)[:1])
    return wanted | other


def _marks(text: bytes) -> bytes:
    plain = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    codes = np.frombuffer(plain, np.uint8)
    is_outside = ~np.logical_xor.accumulate(codes == ord('"'))
    # A depth cannot overflow without first passing the limit.
    depths = np.cumsum(np.frombuffer(plain.translate(_STEPS), np.int8) * is_outside, dtype=np.int8)
    if depths.max(initial=0) > DEEPEST_JSON:
        raise invalid(f"The JSON is nested too deeply. The limit is a depth of {DEEPEST_JSON}.")
    marks = depths * (codes == ord(",")) + (depths + _COLON) * (codes == ord(":"))
    return (marks * is_outside).tobytes()


def _value(text: bytes, marks: bytes, start: int, end: int, depth: int) -> Any:
    start = _past_space(text, start, end)
    if end - start <= PIECE or text[start] not in b"[{":
        return _loads(text[start:end], start)
    kind, closer = (LongList, "]") if text[start] == ord("[") else (LongObject, "}")
    last = text.rfind(closer.encode(), start, end)
    if last < 0:
        raise _malformed(f"Expecting '{closer}'", end)
    if (rest := _past_space(text, last + 1, end)) < end:
        raise _malformed("Extra data", rest)
    return kind(text, marks, start + 1, last, depth)


def _lone_item(parent: _Long, start: int, end: int) -> list[Any] | dict[str, Any]:
    text, marks, depth = parent.text, parent.marks, parent.depth
    if _past_space(text, start, end) == end:
        return [] if isinstance(parent, LongList) else {}
    if isinstance(parent, LongList):
        return [_value(text, marks, start, end, depth + 1)]
    if (colon := marks.find(depth + _COLON, start, end)) < 0:
        raise _malformed("Expecting ':' delimiter", end)
    if text[_past_space(text, start, end)] != ord('"'):
        raise _malformed("Expecting property name enclosed in double quotes", start)
    return {_loads(text[start:colon], start): _value(text, marks, colon + 1, end, depth + 1)}


def _check(value: Any) -> None:
    """A part that nothing goes on to read must be JSON too."""
    if isinstance(value, _Long):
        for piece in pieces(value):
            _check(next(iter(piece.values() if isinstance(piece, dict) else piece), None))


def _past_space(text: bytes, start: int, end: int) -> int:
    return match.end() if (match := _SPACE.match(text, start, end)) else start


def _loads(text: bytes, offset: int) -> Any:
    try:
        return json.loads(text.decode())
    except json.JSONDecodeError as error:
        position = offset + len(error.doc[: error.pos].encode())
        raise _malformed(error.msg.removesuffix(" at"), position) from None
    except ValueError as error:
        raise invalid(f"JSON parse error: {error}") from None


def _malformed(problem: str, position: int) -> Exception:
    return invalid(f"JSON parse error: {problem} at byte {position}.")
