"""A connection over TF Serving's REST API."""

import json
import urllib.parse
from collections.abc import Mapping
from typing import Any

import numpy as np
import urllib3

from exporters.client.connection import NotServed, TooLarge, Transient, answered, unreachable
from exporters.runtime.interface import Arrays, Layout, TensorLayout

_ERRORS: dict[int, type[Exception]] = {404: NotServed, 413: TooLarge}
_ERRORS |= dict.fromkeys([429, 502, 503, 504], Transient)
_DTYPES = {"DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_HALF": "float16"}


class RestConnection:
    """A `Connection`. `root` is the URL up to and with `/v1/models`."""

    def __init__(self, root: str) -> None:
        self._root, self._pool = root, urllib3.PoolManager(retries=False, maxsize=16)

    def states(self, name: str, seconds: float) -> Mapping[int, str]:
        reply = self._ask(_path(name), "model_version_status", seconds)
        return {int(x["version"]): x["state"] for x in reply["model_version_status"]}

    def metadata(
        self, name: str, which: int | str, seconds: float
    ) -> tuple[int, Mapping[str, Layout]]:
        reply = self._ask(f"{_path(name, which)}/metadata", "metadata", seconds)
        signatures = reply["metadata"]["signature_def"]["signature_def"]
        layouts = {
            key: Layout(_side(x.get("inputs", {})), _side(x.get("outputs", {})))
            for key, x in signatures.items()
        }
        return int(reply["model_spec"]["version"]), layouts

    def predict(
        self, name: str, version: int, signature: str, inputs: Arrays, seconds: float
    ) -> Arrays:
        columns = {key: array.tolist() for key, array in inputs.items()}
        request = {"signature_name": signature, "inputs": columns}
        outputs = self._ask(f"{_path(name, version)}:predict", "outputs", seconds, request)
        return x if isinstance(x := outputs["outputs"], dict) else {"": x}

    def _ask(self, path: str, key: str, seconds: float, request: Any = None) -> Any:
        url, method = self._root + path, "POST" if request else "GET"
        try:
            timeout = urllib3.Timeout(total=seconds)
            response = self._pool.request(method, url, json=request, timeout=timeout)
        except urllib3.exceptions.HTTPError as error:
            raise unreachable(url, error) from None
        try:
            reply = json.loads(response.data)
            if response.status == 200 and key in reply:
                return reply
            problem = reply["error"]
        except (KeyError, TypeError, ValueError):
            problem = f"status {response.status}, and {response.data[:200]!r}. Is this TF Serving?"
        usual = ValueError if response.status < 500 else ConnectionError
        raise answered(_ERRORS.get(response.status, usual), url, problem)


def _path(name: str, which: int | str | None = None) -> str:
    kind = "versions" if isinstance(which, int) else "labels"
    parts = [name] if which is None else [name, kind, str(which)]
    return "".join(f"/{urllib.parse.quote(part, safe='')}" for part in parts)


def _side(tensors: Mapping[str, Any]) -> dict[str, TensorLayout]:
    def layout(tensor: Mapping[str, Any]) -> TensorLayout:
        sizes = [int(x.get("size", 0)) for x in tensor.get("tensor_shape", {}).get("dim", ())]
        name = _DTYPES.get(tensor["dtype"], tensor["dtype"].removeprefix("DT_").lower())
        dtype = np.dtype(name if name in np.sctypeDict else object)
        return TensorLayout(tuple(None if size < 0 else size for size in sizes), dtype)

    return {name: layout(tensor) for name, tensor in tensors.items()}
