import gymnasium
import numpy as np
import pytest
import tensorflow as tf

from agents_tk import envs
from tests.toy_envs import Counter, TensorCounter

SEED = tf.constant([0, 1])


def play(env, steps):
    state, observation = env.reset(1, SEED)
    results = [(observation,)]
    for _ in range(steps):
        state, *result = env.step(state, tf.zeros(1, tf.int64), SEED)
        results.append(result)
    return results


def test_time_limit_truncates_and_does_not_terminate():
    results = play(envs.TimeLimit(TensorCounter(length=9), 2), 2)[1:]
    assert [(bool(r[2]), bool(r[3])) for r in results] == [(False, False), (False, True)]


def test_frame_stack_matches_gymnasium():
    real = gymnasium.wrappers.FrameStackObservation(Counter(length=9), 3)
    env = envs.FrameStack(TensorCounter(length=9), 3)
    expected = [real.reset()[0]] + [real.step(0)[0] for _ in range(4)]
    assert env.observation_space == real.observation_space
    np.testing.assert_array_equal([result[0][0] for result in play(env, 4)], expected)


def test_clip_reward_clips_and_does_not_hide_nan():
    def pay(time, observation, reward, *flags):
        return (
            time,
            observation,
            tf.gather([0, -5, 0.5, 5, np.nan], tf.cast(time, tf.int32)),
            *flags,
        )

    rewards = [r[1][0] for r in play(envs.ClipReward(TensorCounter(9, sabotage=pay)), 4)[1:]]
    np.testing.assert_array_equal(rewards, [-1, 0.5, 1, np.nan])


def test_wrappers_combine_and_keep_the_mask():
    inner = envs.GridWorld([".G"])
    env = envs.TimeLimit(envs.ClipReward(envs.FrameStack(inner, 2)), 5)
    envs.check_env(env, steps=10)
    assert env.action_mask(env.reset(1, SEED)[0]).numpy().tolist() == [[False, True, False, False]]


def test_wrapping_a_gymnasium_env_is_refused():
    with pytest.raises(TypeError, match=r"use `gymnasium\.wrappers`"):
        envs.TimeLimit(Counter(), 5)
