"""A predict request's tensors, as TF Serving's REST API writes them in JSON."""

import base64
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from exporters.runtime.graph_session import dtype_of
from exporters.runtime.interface import Arrays
from exporters.serving import long_json
from exporters.serving.limits import invalid
from exporters.serving.long_json import LongList, LongObject, opened, pieces
from exporters.serving.models import Target

_JSON_TYPES = {"f": (float, int), "i": (int,), "u": (int,), "b": (bool,), "O": (str, dict)}
_WORDS = {"f": "numbers", "i": "integers", "u": "integers", "b": "true or false", "O": "strings"}


def parse(body: bytes) -> dict[str, Any]:
    """Returns a predict request's object."""
    request = opened(long_json.read(body), ["signature_name", "instances", "inputs"])
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise invalid('The JSON must be an object with either "instances" or "inputs".')
    name = request.get("signature_name", "")
    if not isinstance(name, str) or not name.isprintable():
        raise invalid(f'"signature_name" must be a string. Received: {reprlib.repr(name)}')
    return request


def inputs(request: dict[str, Any], target: Target) -> Arrays:
    """Returns the arrays of a request in either form: by rows, or by columns."""
    if not target.inputs:
        raise invalid("A signature without inputs cannot be called over REST. Use gRPC.")
    columns: Iterable[dict[str, Any]]
    if "instances" in request:
        columns = _from_rows(request["instances"], target)
    else:
        columns = [_from_columns(request["inputs"], target)]
    dtypes = {name: dtype_of(tensor) for name, tensor in target.inputs.items()}
    parts = [{name: _array(name, x[name], dtypes[name]) for name in dtypes} for x in columns]
    arrays = {name: _joined(name, [part[name] for part in parts]) for name in dtypes}
    for name, array in arrays.items():
        target.require_shape(name, array.shape)
    return arrays


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and list(value) != ["b64"]


def _from_rows(instances: Any, target: Target) -> Iterator[dict[str, Any]]:
    """Yields the columns of some rows at a time."""
    names, are_bare = [*target.inputs, "b64"], None
    for rows in pieces(instances):
        if not isinstance(rows, list) or not rows:
            raise invalid('"instances" must be a list with at least one row.')
        rows[0] = opened(rows[0], names)
        if are_bare is None:
            are_bare = len(target.inputs) == 1 and not _is_named(rows[0])
        if are_bare:
            yield dict.fromkeys(target.inputs, rows)
            continue
        keys = set(target.inputs)
        for row in rows:
            if not _is_named(row):
                raise invalid(f"Each instance must be an object with the keys {sorted(keys)}.")
            if row.keys() != keys:
                target.require_inputs(row)
        yield {name: [row[name] for row in rows] for name in keys}


def _from_columns(columns: Any, target: Target) -> dict[str, Any]:
    columns = opened(columns, [*target.inputs, "b64"])
    if _is_named(columns):
        target.require_inputs([name for name in target.inputs if name in columns])
        return columns
    if len(target.inputs) > 1:
        raise invalid(f'"inputs" must be an object with the keys {sorted(target.inputs)}.')
    return dict.fromkeys(target.inputs, columns)


def _array(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    if isinstance(value, LongList):
        return _joined(name, [_array(name, piece, dtype) for piece in pieces(value)])
    if isinstance(value, list) and value and isinstance(value[0], LongList | LongObject):
        return _array(name, value[0], dtype)[None]  # It is alone in its piece.
    value = opened(value, ["b64"])
    items = np.array(value, object)
    if dtype.kind not in _JSON_TYPES or dtype in (np.float16, np.uint16):
        raise invalid(f"The input {name} is {dtype}, which TF Serving's JSON lacks. Use gRPC.")
    if wrong := set(map(type, items.flat)).difference(_JSON_TYPES[dtype.kind]):
        if list in wrong:
            raise _ragged(name)
        example = reprlib.repr(next(item for item in items.flat if type(item) in wrong))
        raise invalid(
            f"The input {name} has the dtype {dtype}, so it must hold {_WORDS[dtype.kind]}. "
            f"Received: {example}"
        )
    try:
        if dtype.kind == "O":
            return np.array(list(map(_bytes, items.flat)), object).reshape(items.shape)
        with np.errstate(over="raise"):
            return np.array(value, dtype)
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise invalid(
            f"The input {name} has a value that does not fit its dtype: {error}"
        ) from None


def _joined(name: str, parts: list[np.ndarray]) -> np.ndarray:
    if len({part.shape[1:] for part in parts}) > 1:
        raise _ragged(name)
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _ragged(name: str) -> Exception:
    return invalid(f"The input {name} is ragged: its lists must agree in shape.")


def _bytes(item: str | dict[str, str]) -> bytes:
    return item.encode() if isinstance(item, str) else base64.b64decode(item["b64"], validate=True)
