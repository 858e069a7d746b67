import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Each core has a worker of its own, so more threads would only be in the way.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")

import pytest
import tensorflow as tf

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
