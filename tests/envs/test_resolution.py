"""What float32 loses is refused by name, and ordinary float64 is not."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import agents_tk as atk
from agents_tk.envs.batches.resolution import Resolution
from agents_tk.envs.source import EnvSource
from tests.toy_envs import Bandit, TensorCounter


class Showing(Bandit):
    """Shows a constant and `value(sign, time)`, and pays `pay(sign)`."""

    def __init__(self, value, pay=float, dtype=np.float64):
        super().__init__(spaces.Box(-(2**62), 2**62, (2,), dtype))
        self.value, self.pay = value, pay

    def reset(self, *, seed=None, options=None):
        self.time, self.signs = 0, np.random.default_rng(seed).choice([-1, 1], 999).tolist()
        return self.step(0)[0], {}

    def step(self, action):
        self.time += 1
        sign = self.signs[self.time]
        shown = np.array([1, self.value(sign, self.time)], self.observation_space.dtype)
        return shown, self.pay(sign), False, False, {}


def play(make, vector=False):
    envs = EnvSource(SyncVectorEnv([make] * 16) if vector else make).batch(16)
    envs.reset(0)
    for _ in range(520):
        envs.step(np.zeros(16, int))


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([lambda x, _: 1e8 + x], r"`observation\[1\]` .* float32 .* subtract .* 100000000\."),
        ([lambda x, _: 2**60 + x, float, np.int64], r"`observation\[1\]` .* float32 .* subtract"),
        ([lambda x, _: 1e-20 * x], r"`observation\[1\]` .* 0 in the float32 .* multiply"),
        ([lambda x, _: x, lambda x: 1e9 + x], "`reward` stays between 999999999.0 and .* float32"),
        ([lambda x, _: x, lambda x: 1e-60 * x], "`reward` .* 0 in the float32"),
    ],
)
def test_what_float32_loses_is_refused(arguments, message, vector):
    with pytest.raises(ValueError, match=message):
        play(lambda: Showing(*arguments), vector)


@pytest.mark.parametrize(
    "value",
    [
        lambda x, _: 0.42 + 1e-9 * x,
        lambda x, _: 1e14 + 0.0625 * x,
        lambda x, _: 1e-17 * x,
        lambda x, _: 1e6 + x,
        lambda x, _: 1e8 + 1,
        lambda x, _: 1e8 + 4 + 4 * x,
        lambda _, time: 1e8 + 0.01 * time,
        lambda _, time: 1e8 + 1.005**time,
        lambda _, time: 1e8 + (time > 150),
        lambda x, time: 0.1**time * x,
    ],
)
def test_jitter_and_slow_starts_are_not_refused(value):
    play(lambda: Showing(value))


def follow(values):
    resolution = Resolution(values.shape[1])
    for step, rows in enumerate(values):
        resolution.advance()
        if step % 7 == 0:
            resolution.add("observation", rows)


def test_random_walks_are_not_refused_and_a_smooth_wave_is():
    follow(1e8 + np.random.default_rng(0).normal(0, 0.01, (2100, 16, 100)).cumsum(axis=0))
    with pytest.raises(ValueError, match="its changes are lost"):
        follow(1e8 + np.sin(np.arange(2100) / 30)[:, None] * np.ones(16))


@pytest.mark.slow
def test_a_compiled_env_is_refused_too():
    def offset(time, observation, *rest):
        return time, tf.cast(observation, tf.float64) + 1e8, *rest

    with pytest.raises(ValueError, match=r"`observation\[0\]` stays between .* float32"):
        atk.envs.check_env(TensorCounter(sabotage=offset), steps=1)
