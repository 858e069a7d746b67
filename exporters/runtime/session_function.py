"""Running a traced function on NumPy arrays, in a graph session on the calling thread."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from exporters.runtime.devices import has_gpu
from exporters.runtime.graph_session import acting_config
from exporters.runtime.internals import direct_reader, session_callable


class SessionFunction:
    """A concrete function that reads its own copy of the variables, which `refresh` updates.

    For a small network, the cheapest eager call costs twice what this does.
    """

    @staticmethod
    def can_run(function: Any) -> bool:
        """The session is on the CPU, and cannot share any other resource, such as a table."""
        resources = [tensor for tensor in function.captured_inputs if tensor.dtype == tf.resource]
        only_variables = len(resources) == len(function.variables)
        return only_variables and not has_gpu()

    def __init__(self, function: Any) -> None:
        variables = function.variables
        self._read = direct_reader(variables)
        constants = {id(x): x.numpy() for x in function.captured_inputs if x.dtype != tf.resource}
        handles = [id(variable.handle) for variable in variables]
        graph = tf.Graph()
        with graph.as_default():
            values = [tf.compat.v1.placeholder(v.dtype, v.shape) for v in variables]
            copies = [tf.Variable(value) for value in values]
            assign = tf.group(*(copy.initializer for copy in copies))
            captures = {key: tf.constant(value) for key, value in constants.items()}
            captures.update(zip(handles, (copy.handle for copy in copies), strict=True))
            specs = tf.nest.flatten(function.structured_input_signature)
            inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
            function.add_to_graph(graph)
            outputs = function.inference_fn.call_flat(
                *inputs, *(captures[id(tensor)] for tensor in function.captured_inputs)
            )
        config = acting_config(cpu_only=True)
        config.experimental.executor_type = "SINGLE_THREADED_EXECUTOR"
        self._session = tf.compat.v1.Session(graph=graph, config=config)
        self._assign = session_callable(self._session, _names(values), target=[assign.name])
        self._run = session_callable(self._session, _names(inputs), _names(outputs))

    def refresh(self) -> None:
        """Takes the variables' present values. Their memory is shared, so size costs nothing."""
        self._assign(*self._read())

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Maps flat inputs, which must have the traced shapes and dtypes, to flat outputs."""
        return self._run(*arrays)


def _names(tensors: Sequence[tf.Tensor]) -> list[str]:
    return [tensor.name for tensor in tensors]
