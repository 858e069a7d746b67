"""Saves the XLA programs that `fit` would compile for a GPU, for `speed.py --replay` to time.

It needs TensorFlow but no GPU. Each work's .npz has the StableHLO `program`, its first arguments
`input_0`, `input_1`, ..., and `updates`: the pairs of an output and the argument that it becomes.
"""

import argparse
import re
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf
from contenders.ours import make_agent
from works import GPU_WORKS, WORKS

from agents_tk.collectors.opening import open_collector
from agents_tk.envs.source import EnvSource


def capture(work, path):
    agent = make_agent(work, seed=0)
    with EnvSource(work.env) as source:
        collector = open_collector(agent, source, [], None, work.num_envs, None)
        program = agent.trainer.prepare(collector, agent.prepare(work.num_envs))
        program.attach(collector)
        position = program.start()
    iterations = max(1, agent.env_steps_per_execution() // work.steps)
    arguments = position, tf.constant(iterations, tf.int64)
    # Some layers take another form on a CPU.
    with mock.patch("tensorflow.config.list_logical_devices", return_value=["GPU"]):
        traced = agent.train_function.get_concrete_function(*arguments)
    lower = agent.train_function.experimental_get_compiler_ir(*arguments)

    variables = {id(variable.handle): variable for variable in traced.variables}
    captured = [variables.get(id(tensor), tensor) for tensor in traced.captured_inputs]
    inputs = [tensor.numpy() for tensor in (*tf.nest.flatten(arguments), *captured)]
    # The position comes first among both inputs and outputs. XLA knows where the variables are.
    carried = len(tf.nest.flatten(position))
    aliases = re.findall(r"\{(\d+)\}: \((\d+),", lower(stage="hlo").partition("\n")[0])
    np.savez_compressed(
        path,
        program=lower(stage="stablehlo"),
        updates=[*zip(range(carried), range(carried), strict=True), *np.array(aliases, int)],
        iterations_input=carried,
        **{f"input_{index}": value for index, value in enumerate(inputs)},
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--works", nargs="+", choices=GPU_WORKS, default=GPU_WORKS)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.works:
        capture(WORKS[name], path := options.folder / f"{name}.npz")
        print(path, flush=True)


if __name__ == "__main__":
    main()
