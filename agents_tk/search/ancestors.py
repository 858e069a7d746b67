"""Finding which ops of a trace its results depend on."""

from collections.abc import Sequence

import tensorflow as tf

from agents_tk.types import Tensor


def ancestors(tensors: Sequence[Tensor]) -> set[tf.Operation]:
    """Returns the ops that these tensors are computed from."""
    found, pending = set(), [tensor.op for tensor in tensors]
    while pending:
        if (operation := pending.pop()) not in found:
            found.add(operation)
            pending += [tensor.op for tensor in operation.inputs]
    return found
