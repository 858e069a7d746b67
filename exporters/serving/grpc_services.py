"""TF Serving's gRPC services."""

import concurrent.futures
import functools
import math
from collections.abc import Callable
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import model_service_pb2_grpc, predict_pb2, prediction_service_pb2_grpc

from exporters.serving.limits import LARGEST_REQUEST, invalid, message_of
from exporters.serving.models import Models, Target

_THREADS = 8
_PIECE = 2**16
_CODES = {code.value[0]: code for code in grpc.StatusCode}


def make_server(models: Models) -> grpc.Server:
    """Returns a server that has no port yet."""
    # By default a second server would share a port with the first, and take half its requests.
    options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", LARGEST_REQUEST)]
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(_THREADS), options=options)
    services = _Services(models)
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(services, server)
    model_service_pb2_grpc.add_ModelServiceServicer_to_server(services, server)
    return server


def _reporting_errors(method: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def answer(self: Any, request: Any, context: grpc.ServicerContext) -> Any:
        try:
            return method(self, request)
        except tf.errors.OpError as error:
            context.abort(_CODES[error.error_code], message_of(error))

    return answer


class _Services(
    prediction_service_pb2_grpc.PredictionServiceServicer,
    model_service_pb2_grpc.ModelServiceServicer,
):
    def __init__(self, models: Models) -> None:
        self._models = models

    @_reporting_errors
    def Predict(self, request: Any) -> Any:
        with self._models.counting(request.model_spec, "GRPC"):
            return self._predict(request, self._models.find(request.model_spec))

    def _predict(self, request: Any, target: Target) -> Any:
        target.require_inputs(request.inputs)
        outputs = target.predict({key: _array(key, x, target) for key, x in request.inputs.items()})
        wanted = list(request.output_filter or outputs)
        if len(set(wanted) & set(outputs)) < len(wanted):
            raise invalid(f"`output_filter` may name each of {list(outputs)} once, not {wanted}.")
        response = predict_pb2.PredictResponse(model_spec=target.spec)
        for name in wanted:
            _fill(response.outputs[name], np.asarray(outputs[name]))
        return response

    @_reporting_errors
    def GetModelMetadata(self, request: Any) -> Any:
        if set(request.metadata_field) != {"signature_def"}:
            raise invalid("`metadata_field` must hold `signature_def`, and nothing else.")
        return self._models.metadata(request.model_spec)

    @_reporting_errors
    def GetModelStatus(self, request: Any) -> Any:
        return self._models.status(request.model_spec)


def _array(name: str, proto: Any, target: Target) -> np.ndarray:
    dtype = tf.as_dtype(target.inputs[name].dtype)
    if proto.dtype != dtype.as_datatype_enum:
        found = proto.DESCRIPTOR.fields_by_name["dtype"].enum_type.values_by_number.get(proto.dtype)
        raise invalid(
            f"The input {name} must have the dtype {dtype.name}. "
            f"Received: {found.name if found else proto.dtype}"
        )
    shape = tuple(dim.size for dim in proto.tensor_shape.dim)
    # A few values may stand for any number of copies of the last one.
    if min(shape, default=0) < 0 or math.prod(shape[:256]) * dtype.size > LARGEST_REQUEST:
        raise invalid(f"The input {name} must take 0 to {LARGEST_REQUEST} bytes. Shape: {shape}")
    target.require_shape(name, shape)
    try:
        return tf.make_ndarray(proto)
    except (ArithmeticError, ValueError) as error:
        raise invalid(f"The values of the input {name} do not fill its shape: {error}") from None


def _fill(proto: Any, array: np.ndarray) -> None:
    """Clients of TF Serving read `float_val` and its like, and never packed bytes."""
    values = array.ravel()
    proto.CopyFrom(tf.make_tensor_proto(values[:1]))
    proto.tensor_shape.CopyFrom(tf.TensorShape(array.shape).as_proto())
    if values.size > 1:
        (field,) = (field.name for field, _ in proto.ListFields() if field.name.endswith("_val"))
        proto.ClearField(field)
        if field == "half_val" or values.dtype.kind == "c":
            values = values.view(np.uint16 if field == "half_val" else values.real.dtype)
        # As Python objects, all the values at once would take several times the memory.
        for start in range(0, values.size, _PIECE):
            getattr(proto, field).extend(values[start : start + _PIECE].tolist())
