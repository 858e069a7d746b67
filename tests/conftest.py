import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Each core has a worker of its own, so more threads would only be in the way.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
# Ray would let the other core's tests starve its workers.
os.environ.setdefault("RAY_worker_niceness", "0")
# The tests compile hundreds of programs, and run each only briefly.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"
)

import pytest
import tensorflow as tf

# Likewise. Exports, the command line and the code in the docs are still optimised as a user's are.
tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
# Tracing makes objects by the million, and frequent collections would walk them all each time.
gc.set_threshold(100_000, 20, 20)


@pytest.fixture(params=["eager", "graph", "xla"])
def run(request):
    """Calls a function in each execution mode, and returns NumPy values."""

    def call(function, *arguments):
        if request.param != "eager":
            function = tf.function(function, jit_compile=request.param == "xla", autograph=False)
        result = function(*map(tf.constant, arguments))
        return tf.nest.map_structure(lambda tensor: tensor.numpy(), result)

    return call
