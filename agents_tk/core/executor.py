"""Running a graph as it was traced, so that a seed gives the same bits without XLA."""

import contextlib
from collections.abc import Iterator

from tensorflow.python.eager import context

from agents_tk.core.tensors import has_gpu


@contextlib.contextmanager
def as_traced() -> Iterator[None]:
    """Leaves out TensorFlow's graph optimiser for the functions that this thread calls on a CPU.

    The graphs that it makes of one trace round differently from run to run. The public switch
    would also turn it off for every other thread.
    """
    runtime = context.context()
    before, config = runtime.function_call_options, runtime.config
    config.graph_options.rewrite_options.disable_meta_optimizer |= not has_gpu()
    runtime.function_call_options = context.FunctionCallOptions(before.executor_type, config)
    try:
        yield
    finally:
        runtime.function_call_options = before
