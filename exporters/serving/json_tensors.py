"""Tensors as TF Serving's REST API writes them in JSON."""

import base64
import json
import re
import reprlib
from typing import Any

import numpy as np

from exporters.graph_session import dtype_of
from exporters.serving.limits import DEEPEST_JSON, invalid
from exporters.serving.models import Target

# The closing quote is optional, or each quote after an open one would start a search to the end.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_JSON_TYPES = {"f": (float, int), "i": (int,), "u": (int,), "b": (bool,), "O": (str, dict)}
_WORDS = {"f": "numbers", "i": "integers", "u": "integers", "b": "true or false", "O": "strings"}


def parse(body: bytes) -> dict[str, Any]:
    """Returns a predict request's object."""
    brackets = np.frombuffer(_STRING.sub(b"", body).translate(None, _NOT_BRACKETS), np.uint8)
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    if np.cumsum(2 * opens.astype(np.int8) - 1, dtype=np.int32).max(initial=0) > DEEPEST_JSON:
        raise invalid(f"The JSON is nested too deeply. The limit is a depth of {DEEPEST_JSON}.")
    try:
        request, _ = json.JSONDecoder().raw_decode(body.decode("utf-8-sig").lstrip())
    except ValueError as error:
        raise invalid(f"JSON parse error: {error}") from None
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise invalid('The JSON must be an object with either "instances" or "inputs".')
    name = request.get("signature_name", "")
    if not isinstance(name, str) or not name.isprintable():
        raise invalid(f'"signature_name" must be a string. Received: {reprlib.repr(name)}')
    return request


def predict(request: dict[str, Any], target: Target) -> dict[str, Any]:
    """Answers a request in its own form: by rows, or by columns."""
    if not target.inputs:
        raise invalid("A signature without inputs cannot be called over REST. Use gRPC.")
    by_rows = "instances" in request
    columns = (_from_rows if by_rows else _from_columns)(
        request["instances" if by_rows else "inputs"], target
    )
    inputs = {name: _array(name, columns[name], target) for name in target.inputs}
    outputs = target.predict(inputs)
    if not outputs:
        raise invalid("A signature without outputs cannot be called over REST.")
    values = {name: _plain(name, np.asarray(array)) for name, array in outputs.items()}
    only = next(iter(values.values()))
    if not by_rows:
        return {"outputs": only if len(values) == 1 else values}
    if len({np.shape(array)[:1] for array in outputs.values()}) > 1 or not isinstance(only, list):
        raise invalid('The outputs do not share a first dimension. Send "inputs" instead.')
    rows = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
    return {"predictions": only if len(values) == 1 else rows}


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and list(value) != ["b64"]


def _from_rows(rows: Any, target: Target) -> dict[str, Any]:
    if not isinstance(rows, list) or not rows:
        raise invalid('"instances" must be a list with at least one row.')
    if len(target.inputs) == 1 and not _is_named(rows[0]):
        return dict.fromkeys(target.inputs, rows)
    for row in rows:
        if not _is_named(row):
            raise invalid(f"Each instance must be an object with the keys {sorted(target.inputs)}.")
        target.require_inputs(row)
    return {name: [row[name] for row in rows] for name in target.inputs}


def _from_columns(columns: Any, target: Target) -> dict[str, Any]:
    if _is_named(columns):
        target.require_inputs([name for name in target.inputs if name in columns])
        return columns
    if len(target.inputs) > 1:
        raise invalid(f'"inputs" must be an object with the keys {sorted(target.inputs)}.')
    return dict.fromkeys(target.inputs, columns)


def _array(name: str, value: Any, target: Target) -> np.ndarray:
    dtype, items = dtype_of(target.inputs[name]), np.array(value, object)
    if dtype.kind not in _JSON_TYPES or dtype in (np.float16, np.uint16):
        raise invalid(f"The input {name} is {dtype}, which TF Serving's JSON lacks. Use gRPC.")
    if wrong := set(map(type, items.flat)).difference(_JSON_TYPES[dtype.kind]):
        if list in wrong:
            raise invalid(f"The input {name} is ragged: its lists must agree in shape.")
        example = reprlib.repr(next(item for item in items.flat if type(item) in wrong))
        raise invalid(
            f"The input {name} has the dtype {dtype}, so it must hold {_WORDS[dtype.kind]}. "
            f"Received: {example}"
        )
    target.require_shape(name, items.shape)
    try:
        if dtype.kind == "O":
            return np.array(list(map(_bytes, items.flat)), object).reshape(items.shape)
        with np.errstate(over="raise"):
            return np.array(value, dtype)
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise invalid(
            f"The input {name} has a value that does not fit its dtype: {error}"
        ) from None


def _bytes(item: str | dict[str, str]) -> bytes:
    return item.encode() if isinstance(item, str) else base64.b64decode(item["b64"], validate=True)


def _plain(name: str, array: np.ndarray) -> Any:
    if array.dtype.kind in "fiub":
        return array.tolist()
    if array.dtype.kind not in "OS":
        raise invalid(f"The output {name} is {array.dtype}, which JSON lacks. Use gRPC.")

    def text(item: bytes) -> Any:
        if name.endswith("_bytes"):
            return {"b64": base64.b64encode(item).decode()}
        return item.decode(errors="replace")

    return np.array(list(map(text, array.flat)), object).reshape(array.shape).tolist()
