"""Training on TensorFlow's own GPU runtime. Run these alone with `pytest -m gpu`."""

import functools
import os
import subprocess
import sys

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf

import agents_tk as atk
from exporters.runtime.devices import has_gpu
from tests.toy_envs import Bandit

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="there is no GPU")]

REPLAY = {"hidden_units": (64, 64), "batch_size": 64, "warmup_steps": 128}
AGENTS = {
    "PPO": ("CartPole-v1", {}),
    "IMPALA": ("CartPole-v1", {}),
    "PQN": ("CartPole-v1", {}),
    "DQN": ("CartPole-v1", {**REPLAY, "prioritized": True}),
    "SAC": ("Pendulum-v1", REPLAY),
    "TD3": ("Pendulum-v1", REPLAY),
}
SERVE = """
import sys, numpy, exporters
print(exporters.load_policy(sys.argv[1]).act(numpy.load(sys.argv[2]))[0].tolist())
"""


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("name", AGENTS)
def test_every_weight_trains_on_the_gpu(name, compiled):
    env, settings = AGENTS[name]
    agent = getattr(atk, name)(env, seed=0, **settings)
    before = [weight.numpy() for weight in agent.trainable_weights]
    agent.fit(env if compiled else functools.partial(gymnasium.make, env), 2048, verbose=0)
    assert agent.jit_compile
    for old, weight in zip(before, agent.trainable_weights, strict=True):
        assert np.isfinite(weight.numpy()).all()
        assert (weight.numpy() != old).any()
    assert {tf.DeviceSpec.from_string(w.value.device).device_type for w in agent.weights} == {"GPU"}


@pytest.mark.parametrize(
    ("name", "env"),
    [("PPO", "gymnax/Breakout-MinAtar"), ("PPO", "brax/hopper"), ("AlphaZero", "pgx/othello")],
)
def test_a_jax_env_trains_on_the_gpu_and_jax_stays_off_it(name, env):
    import jax

    agent = getattr(atk, name)(env, seed=0)
    before = agent.trainable_weights[0].numpy()
    agent.fit(env, 4096, verbose=0)
    report = agent.compile_report()
    assert (report["compiler"], report["fused"]) == ("XLA", "collecting and learning")
    assert (agent.trainable_weights[0].numpy() != before).any()
    assert "GPU" in agent.trainable_weights[0].value.device
    assert "GPU" in tf.nest.flatten(atk.envs.make(env).reset(2, tf.constant([0, 0])))[0].device
    assert jax.default_backend() == "cpu"


def assert_alike_on_a_cpu(agent, observations, folder):
    np.save(path := folder / "observations.npy", observations)
    served = subprocess.check_output(
        [sys.executable, "-c", SERVE, agent.export(folder / "policy"), path],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        text=True,
    )
    assert served.strip() == str(agent.act(observations)[0].tolist())


def test_an_export_from_a_gpu_runs_without_one(tmp_path):
    env = Bandit(gymnasium.spaces.Box(-1, 1, (3, 2)))
    encoder = keras.Sequential([keras.layers.LSTM(8, use_cudnn=False)])
    agent = atk.PPO(env, seed=0, encoder=encoder, recurrent="lstm")
    assert_alike_on_a_cpu(agent, np.random.default_rng(0).normal(size=(20, 3, 2)), tmp_path)


def test_a_policy_learned_on_the_gpu_acts_alike_on_a_cpu(tmp_path):
    agent = atk.PPO("CartPole-v1", seed=0)
    agent.fit("CartPole-v1", 200_000, verbose=0)
    assert agent.evaluate("CartPole-v1", verbose=0)["episode_return"] > 400
    assert_alike_on_a_cpu(agent, np.random.default_rng(0).normal(0, 0.1, (20, 4)), tmp_path)
