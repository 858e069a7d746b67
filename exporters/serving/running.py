"""Running a signature for a request, in memory that does not grow with the request's rows."""

import math
import re
from typing import Any

import numpy as np
import tensorflow as tf

from exporters.runtime.graph_session import GraphSession, dtype_of, shape_of
from exporters.runtime.interface import Arrays
from exporters.serving.limits import LARGEST_ANSWER, invalid, size_of

# A network's layers take far more memory than its inputs, so it gets this much at a time.
_ROWS, _VALUES = 1024, 2**22
_ROWS_OF_TEXT = 64
# What TensorFlow puts around a message: the names of nodes, and on a GPU a list of errors.
_AROUND = re.compile(
    r"\{\{function_node [^}]*\}\} *|\n\s*\[\[.*|^\d+ root error.*?\(0\) \w+: ", re.S
)


def run(model: GraphSession, signature: str, inputs: Arrays) -> Arrays:
    """Returns the outputs, unless they would be too large to send."""
    tensors = model.signatures[signature]
    if list(inputs) == ["batch_size"] and not inputs["batch_size"].ndim:
        # For `get_initial_state`, one number asks for any number of rows.
        row = sum(math.prod(n or 1 for n in shape_of(x)) for x in tensors.outputs.values())
        _require_within_limit(int(inputs["batch_size"]) * row)
    count, step = _rows_and_step(tensors, inputs)
    if count <= step:
        outputs = _call(model, signature, inputs)
        _require_within_limit(sum(size_of(np.asarray(array)) for array in outputs.values()))
        return outputs
    parts, size = [], 0
    for start in range(0, count, step):
        some = {name: array[start : start + step] for name, array in inputs.items()}
        end = min(start + step, count)
        parts.append(_call(model, signature, some, f" (in rows {start} to {end - 1})"))
        if any(np.shape(array)[:1] != (end - start,) for array in parts[-1].values()):
            raise invalid(f"{signature!r} does not answer row by row, so send at most {step} rows.")
        size += sum(map(size_of, parts[-1].values()))
        _require_within_limit(size)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _rows_and_step(tensors: Any, inputs: Arrays) -> tuple[int, int]:
    """Counts no rows in a request that cannot be cut, such as one whose inputs disagree."""
    lengths = {array.shape[:1] for array in inputs.values()}
    if len(lengths) != 1 or not (count := sum(lengths.pop())) > 1:
        return 0, 1
    for tensor in (*tensors.inputs.values(), *tensors.outputs.values()):
        if shape_of(tensor)[:1] != (None,) and not tensor.tensor_shape.unknown_rank:
            return 0, 1
    has_text = any(dtype_of(tensor).kind == "O" for tensor in tensors.outputs.values())
    fitting = _VALUES * count // max(1, sum(array.size for array in inputs.values()))
    return count, max(1, min(fitting, _ROWS_OF_TEXT if has_text else _ROWS))


def _call(model: GraphSession, signature: str, inputs: Arrays, where: str = "") -> Arrays:
    try:
        return model.call(signature, inputs)
    except tf.errors.InvalidArgumentError as error:
        message = _AROUND.sub("", error.message).strip()
        if asserted := re.fullmatch(r"assertion failed: \[(.*)\]", message, re.S):
            message = asserted[1].replace("] [", " ")
        raise invalid(message + where) from None


def _require_within_limit(size: int) -> None:
    if size > LARGEST_ANSWER:
        raise invalid(f"The answer would have over {LARGEST_ANSWER} values. Send fewer rows.")
