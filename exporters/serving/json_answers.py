"""A signature's outputs in TF Serving's JSON, written a piece at a time to bound its memory."""

import base64
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from exporters.runtime.interface import Arrays
from exporters.serving.limits import invalid, size_of

PIECE = 2**16


def write(outputs: Arrays, by_rows: bool) -> Iterator[str]:
    """Returns the text of an answer in its request's form: by rows, or by columns."""
    arrays = {name: np.asarray(array) for name, array in outputs.items()}
    if not arrays:
        raise invalid("A signature without outputs cannot be called over REST.")
    for name, array in arrays.items():
        if array.dtype.kind not in "fiubOS":
            raise invalid(f"The output {name} is {array.dtype}, which JSON lacks. Use gRPC.")
    lengths = {array.shape[:1] for array in arrays.values()}
    if by_rows and (len(lengths) > 1 or () in lengths):
        raise invalid('The outputs do not share a first dimension. Send "inputs" instead.')
    if len(arrays) == 1:
        value = _array(*arrays.popitem())
    else:
        value = _rows(arrays) if by_rows else _columns(arrays)
    return _enclosed("{}", [_member("predictions" if by_rows else "outputs", value)])


def _columns(arrays: Arrays) -> Iterator[str]:
    return _enclosed("{}", (_member(name, _array(name, x)) for name, x in arrays.items()))


def _rows(arrays: Arrays) -> Iterator[str]:
    count = len(next(iter(arrays.values())))
    step = PIECE * count // max(1, sum(map(size_of, arrays.values())))

    def some(start: int) -> Iterable[str]:
        if not step:
            return _columns({name: array[start, ...] for name, array in arrays.items()})
        columns = [_plain(name, array[start : start + step]) for name, array in arrays.items()]
        rows = [dict(zip(arrays, row, strict=True)) for row in zip(*columns, strict=True)]
        return [json.dumps(rows)[1:-1]]

    return _enclosed("[]", map(some, range(0, count, step or 1)))


def _array(name: str, array: np.ndarray) -> Iterator[str]:
    if not array.ndim or (size := size_of(array)) <= PIECE:
        return iter([json.dumps(_plain(name, array))])
    step = PIECE * len(array) // size

    def some(start: int) -> Iterable[str]:
        if not step:
            return _array(name, array[start, ...])
        return [json.dumps(_plain(name, array[start : start + step]))[1:-1]]

    return _enclosed("[]", map(some, range(0, len(array), step or 1)))


def _member(key: str, value: Iterable[str]) -> Iterator[str]:
    yield f"{json.dumps(key)}: "
    yield from value


def _enclosed(brackets: str, items: Iterable[Iterable[str]]) -> Iterator[str]:
    yield brackets[0]
    for index, item in enumerate(items):
        yield ", " * bool(index)
        yield from item
    yield brackets[1]


def _plain(name: str, array: np.ndarray) -> Any:
    if array.dtype.kind not in "OS":
        return array.tolist()

    def text(item: bytes) -> Any:
        if name.endswith("_bytes"):
            return {"b64": base64.b64encode(item).decode()}
        return item.decode(errors="replace")

    return np.array(list(map(text, array.flat)), object).reshape(array.shape).tolist()
