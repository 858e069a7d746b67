import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import pytest
import tensorflow as tf


@pytest.fixture(params=["eager", "graph", "xla"])
def run(request):
    """Calls a function in each execution mode, and returns NumPy values."""

    def call(function, *arguments):
        if request.param != "eager":
            function = tf.function(function, jit_compile=request.param == "xla", autograph=False)
        result = function(*map(tf.constant, arguments))
        return tf.nest.map_structure(lambda tensor: tensor.numpy(), result)

    return call
