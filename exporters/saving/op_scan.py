"""Finding in a graph what a stock TF Serving cannot run, or would run wrongly."""

import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from exporters.runtime.internals import must_compile

_PYTHON = re.compile(r"(Eager)?PyFunc(Stateless)?|GeneratorDataset")
# TF Serving has the ops of TF Text and TF Decision Forests built in.
_BUILT_IN = ("TFText>", "SimpleML")
_WRITES = re.compile(
    r"Assign.*VariableOp|Resource(Scatter|Apply|SparseApply|StridedSliceAssign|CountUpTo).*"
    r"|RngReadAndSkip|LookupTable(Insert|Remove).*"
)
_WITHOUT_XLA = "Remove `jit_compile=True`, and any JAX function, from the policy's layers."


def require_servable(function: Any) -> None:
    """Raises unless a stock server can run a concrete function for many clients at once."""
    require_servable_ops(function.graph.as_graph_def())
    require_no_writes(function)


def require_servable_ops(graph: tf.compat.v1.GraphDef) -> None:
    """Raises at the first op, in the graph or its functions, that TF Serving lacks."""
    functions = {function.signature.name: function for function in graph.library.function}
    for node in _nodes(graph):
        if node.op not in functions and (obstacle := _obstacle(node)):
            raise ValueError(
                f"TF Serving cannot run the op {node.op} ('{node.name}'), so nothing was "
                f"exported. {obstacle}"
            )
    for name, function in functions.items():
        if must_compile(function):
            raise ValueError(
                f"TF Serving cannot compile '{name}' with XLA, so nothing was exported. "
                + _WITHOUT_XLA
            )


def require_no_writes(function: Any) -> None:
    """Raises if a traced function changes a variable, which all a server's clients would share."""
    # Keras's recurrent layers draw dropout masks even when they use none. That does no harm.
    seeds = {id(v.handle) for v in function.variables if "seed_generator_state" in v.name}
    harmless = {inner.op.name for outer, inner in function.graph.captures if id(outer) in seeds}
    for node in _nodes(function.graph.as_graph_def()):
        if _WRITES.fullmatch(node.op) and node.input[0] not in harmless:
            raise ValueError(
                f"The policy changes a variable as it acts, in the op {node.op} ('{node.name}'), "
                "so a server's clients would disturb each other. Nothing was exported. Keep memory "
                "in the policy's state, and let no layer be stateful or always in training mode."
            )


def _nodes(graph: tf.compat.v1.GraphDef) -> Iterator[tf.compat.v1.NodeDef]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def _obstacle(node: tf.compat.v1.NodeDef) -> str | None:
    if _PYTHON.fullmatch(node.op):
        return "It calls Python. Replace `tf.py_function` or `tf.numpy_function` with tensor ops."
    if node.op.startswith("Xla") or must_compile(node):
        return f"It needs XLA. {_WITHOUT_XLA}"
    if node.op.startswith("Cudnn"):
        return "It needs a GPU. Make the LSTM or GRU layer with `use_cudnn=False`."
    layout = node.attr["data_format"].s if "data_format" in node.attr else b""
    if layout.startswith(b"NC") and re.search("Conv|Pool", node.op):
        return 'It needs a GPU. Make the layer with `data_format="channels_last"`.'
    if "GPU" in node.device.upper():
        return f"It is pinned to {node.device}. Remove `tf.device` from the policy's layers."
    if not hasattr(tf.raw_ops, node.op) and not node.op.startswith(_BUILT_IN):
        return "It is a custom op. Replace it with TensorFlow's own."
    return None
