"""Calling a traced function without the Python work that costs more than a small network does."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

# Not public, but every generated op wrapper calls the same two modules.
from tensorflow.python.eager import context, execute


def direct_call(function: Any) -> Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]:
    """Returns a concrete function as one from flat eager tensors to flat eager tensors.

    Nothing is converted or checked, so the inputs must have the traced shapes and dtypes.
    """
    runtime = context.context()
    options = tuple(itertools.chain(*runtime.function_call_options.as_attrs().items()))
    captures, output_count = function.captured_inputs, len(function.outputs)

    def call(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        # Reading the name here keeps `function` alive, and so registered with the runtime.
        name = function.inference_fn.name
        return execute.execute(name, output_count, [*tensors, *captures], options, runtime)

    return call


def direct_reader(variables: Sequence[tf.Variable]) -> Callable[[], list[np.ndarray]]:
    """Returns a function that gives views of CPU variables' values, which must not be written to.

    It is one op. That runs on the calling thread, where a function waits for another to wake.
    """
    runtime, handles = context.context(), [variable.handle for variable in variables]
    options = "N", len(handles), "dtypes", [v.dtype.as_datatype_enum for v in variables]

    def read() -> list[np.ndarray]:
        values = execute.execute("_ReadVariablesOp", len(handles), handles, options, runtime)
        return [np.asarray(value._numpy()) for value in values]

    return read if handles else list
