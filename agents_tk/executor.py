"""Running a graph's ops in one fixed order, so that a seed gives the same bits without XLA."""

import contextlib
from collections.abc import Iterator

from tensorflow.python.eager import context

from agents_tk.tensors import has_gpu

_EXECUTOR = "SINGLE_THREADED_EXECUTOR"


@contextlib.contextmanager
def in_fixed_order() -> Iterator[None]:
    """Applies to the functions that this thread calls on a CPU. Each op still uses every core.

    TensorFlow adds three or more tensors into whichever of them no other op needs any longer. With
    ops side by side, the order of such a sum, and so its rounding, depends on their timing.
    """
    if has_gpu():
        yield
        return
    runtime = context.context()
    before, config = runtime.function_call_options, runtime.config
    # The public switch leaves this out, and so fails on a loop that was traced outside it.
    config.experimental.executor_type = _EXECUTOR
    runtime.function_call_options = context.FunctionCallOptions(_EXECUTOR, config)
    try:
        yield
    finally:
        runtime.function_call_options = before
