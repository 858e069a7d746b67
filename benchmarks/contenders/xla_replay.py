"""A program from `capture.py`, compiled and run by JAX's XLA. It needs no TensorFlow."""

import re

import jax
import numpy as np
from jax.extend import backend


def start(work, seed, path):
    jax.config.update("jax_enable_x64", True)
    with np.load(path) as file:
        names = [name for name in file.files if name.startswith("input_")]
        inputs = [jax.device_put(file[f"input_{index}"]) for index in range(len(names))]
        program, updates = str(file["program"]), file["updates"].tolist()
        counter = int(file["iterations_input"])
    most, executable = int(inputs[counter]), None

    def train(steps):
        nonlocal executable
        executable = executable or _compile(program, updates)
        for done in range(0, steps // work.steps, most):
            inputs[counter] = jax.device_put(np.int64(min(most, steps // work.steps - done)))
            outputs = executable.execute(inputs)
            for output, argument in updates:
                inputs[argument] = outputs[output]
            # The report follows the position, and begins with the iterations that did not run.
            if int(outputs[counter]):
                raise RuntimeError("The program has stopped at a fault, or a loss that is NaN.")

    return train, None


def _compile(program, updates):
    # TensorFlow leaves in one op that is not StableHLO. A conversion to the same type is a copy.
    program = program.replace("mhlo.copy", "stablehlo.convert")
    outputs = {argument: output for output, argument in updates}

    def in_place(argument):
        output = outputs.get(int(argument[1]))
        return argument[0] + ("" if output is None else f" {{tf.aliasing_output = {output} : i32}}")

    signature = re.search(r"@main\(.*?\) ->", program)[0]
    program = program.replace(signature, re.sub(r"%arg(\d+): tensor<.*?>", in_place, signature))
    options = backend.get_compile_options(num_replicas=1, num_partitions=1)
    return backend.get_backend().compile_and_load(program, jax.devices()[:1], options)
