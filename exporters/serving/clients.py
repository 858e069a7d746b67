"""A served model's signatures, over REST and over gRPC."""

import json
import re
import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
import urllib3
from google.protobuf import json_format
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2, prediction_service_pb2_grpc

from exporters.runtime.graph_session import Arrays, Model, dtype_of
from exporters.serving.routes import MODEL_PATH, model_spec

_PATH = re.compile(rf"(?:/v1/models)?(?P<model>{MODEL_PATH})(?::predict|/)?")
_SECURE = {"http": False, "https": True, "grpc": False, "grpcs": True}
_LARGEST_REPLY = 2**31 - 1


def open_model(url: str, timeout: float) -> Model:
    """Connects to the model that a URL names."""
    parts = urllib.parse.urlsplit(url)
    # A proxy may put the REST routes under a path of its own.
    prefix = parts.path.partition("/v1/models/")[0] if "/v1/models/" in parts.path else ""
    path = _PATH.fullmatch(parts.path.removeprefix(prefix))
    if parts.scheme not in _SECURE or not parts.hostname or not path:
        raise ValueError(
            "A server's URL is http://HOST:8501/v1/models/NAME or grpc://HOST:8500/NAME, and may "
            f"go on with /versions/N or /labels/LABEL. Received: {url!r}"
        )
    if parts.scheme.startswith("grpc"):
        return _GrpcModel(url, parts.netloc, _SECURE[parts.scheme], model_spec(path), timeout)
    return _RestModel(f"{parts.scheme}://{parts.netloc}{prefix}/v1/models{path['model']}", timeout)


class _RestModel:
    def __init__(self, url: str, timeout: float) -> None:
        self._url = url
        # Acting changes nothing on the server, so a request whose connection broke may go again.
        retries = urllib3.Retry(1, allowed_methods=None, redirect=False)
        self._pool = urllib3.PoolManager(timeout=timeout, retries=retries, maxsize=16)
        signatures = get_model_metadata_pb2.SignatureDefMap()
        metadata = self._ask("GET", "/metadata", "metadata")["signature_def"]
        json_format.ParseDict(metadata, signatures, ignore_unknown_fields=True)
        self.signatures: Mapping[str, Any] = dict(signatures.signature_def)

    def call(self, signature: str, inputs: Arrays) -> Arrays:
        columns = {name: array.tolist() for name, array in inputs.items()}
        request = {"signature_name": signature, "inputs": columns}
        values = self._ask("POST", ":predict", "outputs", json=request)
        outputs = self.signatures[signature].outputs
        named = values if len(outputs) > 1 else dict.fromkeys(outputs, values)
        # A version that is newer than the connection may have other info, as of another agent.
        dtypes = {name: dtype_of(tensor) for name, tensor in outputs.items()}
        return {name: np.array(x, dtypes.get(name, np.float32)) for name, x in named.items()}

    def _ask(self, method: str, end: str, key: str, **body: Any) -> Any:
        try:
            response = self._pool.request(method, self._url + end, **body)
        except urllib3.exceptions.HTTPError as error:
            raise _unreachable(self._url, getattr(error, "reason", error)) from None
        try:
            reply = json.loads(response.data)
            if response.status == 200:
                return reply[key]
            problem = reply["error"]
        except (KeyError, TypeError, ValueError):
            problem = f"status {response.status}, and {response.data[:200]!r}. Is this TF Serving?"
        raise _refused(self._url, problem, response.status < 500)


class _GrpcModel:
    def __init__(self, url: str, address: str, secure: bool, spec: Any, timeout: float) -> None:
        self._url, self._spec, self._timeout = url, spec, timeout
        options = [
            ("grpc.max_receive_message_length", _LARGEST_REPLY),
            ("grpc.enable_http_proxy", 0),
        ]
        if secure:
            channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(), options)
        else:
            channel = grpc.insecure_channel(address, options)
        self._stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        request = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec=spec, metadata_field=["signature_def"]
        )
        signatures = get_model_metadata_pb2.SignatureDefMap()
        self._ask(self._stub.GetModelMetadata, request).metadata["signature_def"].Unpack(signatures)
        self.signatures: Mapping[str, Any] = dict(signatures.signature_def)

    def call(self, signature: str, inputs: Arrays) -> Arrays:
        request = predict_pb2.PredictRequest(model_spec=self._spec)
        request.model_spec.signature_name = signature
        for name, array in inputs.items():
            request.inputs[name].CopyFrom(tf.make_tensor_proto(array))
        outputs = self._ask(self._stub.Predict, request).outputs
        return {name: tf.make_ndarray(proto) for name, proto in outputs.items()}

    def _ask(self, method: Callable[..., Any], request: Any) -> Any:
        try:
            return method(request, timeout=self._timeout)
        except grpc.RpcError as error:
            codes = grpc.StatusCode
            if error.code() in (codes.UNAVAILABLE, codes.DEADLINE_EXCEEDED):
                raise _unreachable(self._url, error.details()) from None
            is_fault = error.code() in (codes.INTERNAL, codes.UNKNOWN, codes.DATA_LOSS)
            raise _refused(self._url, error.details(), not is_fault) from None


def _unreachable(url: str, cause: object) -> ConnectionError:
    return ConnectionError(f"No answer from {url}. Is a server running on that port? ({cause})")


def _refused(url: str, problem: str, is_request_wrong: bool) -> Exception:
    return (ValueError if is_request_wrong else ConnectionError)(f"{url} has answered: {problem}")
