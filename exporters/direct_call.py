"""Calling a traced function without the Python work that costs more than a small network does."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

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
