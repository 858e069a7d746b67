"""Traced functions as LiteRT and ONNX models."""

import importlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from exporters.extras import needing_extra

ONNX_OPSET = 18
PACKAGES = {"litert": ("ai_edge_litert",), "onnx": ("onnxruntime", "tf2onnx")}


def require_packages(extra: str) -> None:
    """Raises unless an extra is installed."""
    with needing_extra(extra):
        for package in PACKAGES[extra]:
            importlib.import_module(package)


def with_builtin_ops(converter: Any) -> bytes:
    """Runs a LiteRT converter, for a runtime that has nothing of TensorFlow."""
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    return converter.convert()


def function_to_litert(function: Any, specs: Sequence[tf.TensorSpec]) -> bytes:
    """Converts a `tf.function` that returns a dict. The specs name its inputs."""
    traced = [function.get_concrete_function(*specs)]
    return with_builtin_ops(tf.lite.TFLiteConverter.from_concrete_functions(traced, tf.Module()))


def function_to_onnx(function: Any, specs: Sequence[tf.TensorSpec]) -> bytes:
    """Does the same for ONNX."""
    import onnx
    import tf2onnx

    converted, _ = tf2onnx.convert.from_function(function, list(specs), opset=ONNX_OPSET)
    if lacking := [node for node in converted.graph.node if not onnx.defs.has(node.op_type)]:
        raise ValueError(f"it has no builtin op for {lacking[0].op_type}")
    for tensor in (*converted.graph.input, *converted.graph.output):
        for batch in tensor.type.tensor_type.shape.dim[:1]:
            if batch.dim_param:
                batch.dim_param = "batch"
    return converted.SerializeToString()


FROM_FUNCTION = {"litert": function_to_litert, "onnx": function_to_onnx}
