import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import agents_tk as atk

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"


def small_agent(env, xla=False, **arguments):
    """An agent with short rollouts. Leaving XLA out saves its compile time."""
    defaults = {"seed": 0, "rollout_length": 16, "hidden_units": (16,), "update_epochs": 2}
    agent = atk.PPO(env, **defaults | arguments)
    agent.compile(jit_compile=xla)
    return agent


def same_weights(left, right):
    pairs = zip(left, right, strict=True)
    return all(np.array_equal(one, other) for one, other in pairs)


def all_weights(agent):
    return agent.get_weights() + [variable.numpy() for variable in agent.optimizer.variables]


def assert_nests_close(actual, expected, tolerance=1e-5):
    tf.nest.assert_same_structure(actual, expected)
    for left, right in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        assert (np.asarray(left).dtype, np.shape(left)) == (
            np.asarray(right).dtype,
            np.shape(right),
        )
        np.testing.assert_allclose(left, right, atol=tolerance)


def critic_value(agent, observation):
    step = agent.policy.example_step(1)._replace(observation=tf.constant([observation], tf.float32))
    features, _ = agent.policy.features(step, agent.policy.initial_state(1))
    return float(agent.policy.value(features)[0])


def python(*arguments, cwd=ROOT, check=True, **variables):
    """Runs a new interpreter, whose TensorFlow logging is left as a user's would be."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=inherited | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not (check and result.returncode), result.stdout + result.stderr
    return result
