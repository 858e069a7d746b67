"""A connection over TF Serving's gRPC services."""

from collections.abc import Callable, Mapping
from typing import Any

import grpc
import tensorflow as tf
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from exporters.client.connection import NotServed, TooLarge, answered, unreachable
from exporters.runtime.graph_session import layouts_of
from exporters.runtime.interface import Arrays, Layout

_CODES = grpc.StatusCode
_ERRORS: dict[Any, type[Exception]] = {
    _CODES.NOT_FOUND: NotServed,
    _CODES.RESOURCE_EXHAUSTED: TooLarge,
    **dict.fromkeys([_CODES.INTERNAL, _CODES.UNKNOWN, _CODES.DATA_LOSS], ConnectionError),
}
_OPTIONS = [("grpc.max_receive_message_length", 2**31 - 1), ("grpc.enable_http_proxy", 0)]


class GrpcConnection:
    """A `Connection`. `url` is only for messages."""

    def __init__(self, url: str, address: str, secure: bool) -> None:
        if secure:
            channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(), _OPTIONS)
        else:
            channel = grpc.insecure_channel(address, _OPTIONS)
        self._url, self._models = url, model_service_pb2_grpc.ModelServiceStub(channel)
        self._predictions = prediction_service_pb2_grpc.PredictionServiceStub(channel)

    def states(self, name: str, seconds: float) -> Mapping[int, str]:
        request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": name})
        reply = self._ask(self._models.GetModelStatus, request, seconds)
        return {x.version: x.State.Name(x.state) for x in reply.model_version_status}

    def metadata(
        self, name: str, which: int | str, seconds: float
    ) -> tuple[int, Mapping[str, Layout]]:
        request = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec=_spec(name, which), metadata_field=["signature_def"]
        )
        reply = self._ask(self._predictions.GetModelMetadata, request, seconds)
        reply.metadata["signature_def"].Unpack(found := get_model_metadata_pb2.SignatureDefMap())
        return reply.model_spec.version.value, layouts_of(found.signature_def)

    def predict(
        self, name: str, version: int, signature: str, inputs: Arrays, seconds: float
    ) -> Arrays:
        spec = _spec(name, version) | {"signature_name": signature}
        request = predict_pb2.PredictRequest(model_spec=spec)
        for key, array in inputs.items():
            request.inputs[key].CopyFrom(tf.make_tensor_proto(array))
        outputs = self._ask(self._predictions.Predict, request, seconds).outputs
        return {key: tf.make_ndarray(proto) for key, proto in outputs.items()}

    def _ask(self, method: Callable[..., Any], request: Any, seconds: float) -> Any:
        try:
            return method(request, timeout=seconds)
        except grpc.RpcError as error:
            if error.code() in (_CODES.UNAVAILABLE, _CODES.DEADLINE_EXCEEDED):
                raise unreachable(self._url, error.details()) from None
            kind = _ERRORS.get(error.code(), ValueError)
            raise answered(kind, self._url, error.details()) from None


def _spec(name: str, which: int | str) -> dict[str, Any]:
    if isinstance(which, int):
        return {"name": name, "version": {"value": which}}
    return {"name": name, "version_label": which}
