"""A bad value is named with its env, step and field, and is never learned from."""

import functools
import itertools

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

from tests.helpers import Stub, all_weights, reused_agent, same_weights, small_agent, stub_agent
from tests.toy_envs import UNIT, Bandit, Counter, Masked, Sabotaged, TensorCounter


def assert_fault_leaves_the_agent_clean(agent, env, message):
    """The fault comes in the second iteration, so the agent must be as it was after the first."""
    kept = []
    keep = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: kept.append(all_weights(agent)))
    with pytest.raises(ValueError, match=message):
        agent.fit(env, 4 * 16 * 3, epochs=3, num_envs=4, callbacks=[keep], verbose=0)
    assert len(kept) == 1
    assert same_weights(kept[0], all_weights(agent))


def third_env_breaks(make, position, value, step=21):
    def change(*results):
        return tuple(value if index == position else x for index, x in enumerate(results))

    indices = itertools.count()
    return lambda: Sabotaged(make(), step if next(indices) == 2 else None, change)


@pytest.fixture(scope="module")
def counter_agent():
    return small_agent(Counter)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (1, np.nan, "`reward` must be finite.* Received: nan"),
        (1, None, "`reward` must be an array of numbers. Received: None"),
        (1, np.ones(2), r"`reward` must have shape \(\).* one number with a wrapper"),
        (0, np.float32([np.inf]), "`observation` must be finite.* Received: inf"),
        (0, np.float32([1e30]), "`observation` must be finite"),
        (0, np.zeros(2), r"`observation` must have shape \(1,\). Received: shape \(2,\)"),
        (0, {"x": 1}, "`observation` must be an array of numbers"),
        (2, "no", "`terminated` must be an array of numbers"),
    ],
)
def test_a_python_env_that_breaks_its_spec(counter_agent, position, value, message):
    env = third_env_breaks(Counter, position, value)
    assert_fault_leaves_the_agent_clean(counter_agent, env, f"Env 2, step 21: {message}")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"cell": 5}, r"`observation/cell` must be int64\[\] in 0 to 4. Received: 5"),
        ({"cell": 1.5}, "`observation/cell` must be .* Received: 1.5"),
        (
            {"cel": 1},
            r"`observation` must be a dict with keys \['cell'\]. Received: keys \['cel'\]",
        ),
    ],
)
def test_a_broken_nested_observation(value, message):
    make = functools.partial(Bandit, spaces.Dict(cell=spaces.Discrete(5)))
    env = third_env_breaks(make, 0, value)
    assert_fault_leaves_the_agent_clean(
        reused_agent(make, kind=Stub), env, f"Env 2, step 21: {message}"
    )


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"action_mask": np.zeros(3, bool)}, "allows no action"),
        ({"action_mask": np.ones(4, bool)}, r"must have shape \(3,\)"),
        ({}, "is missing"),
    ],
)
def test_a_bad_mask_on_a_live_step(info, message):
    env = third_env_breaks(Masked, 4, info)
    message = f"Env 2, step 21: `action_mask` {message}"
    assert_fault_leaves_the_agent_clean(reused_agent(Masked, kind=Stub), env, message)


@pytest.mark.parametrize("field", ["reward", "observation", "action_mask"])
@pytest.mark.slow
def test_a_compiled_env_that_breaks_its_spec(field):
    def broken(time):
        return (time == 21) & (tf.range(time.shape[0]) == 2)

    def sabotage(time, observation, reward, *flags):
        if field == "reward":
            reward = tf.where(broken(time), np.nan, reward)
        if field == "observation":
            observation = tf.where(broken(time)[:, None], np.inf, observation)
        return time, observation, reward, *flags

    env = TensorCounter(length=99, sabotage=sabotage)
    if field == "action_mask":
        env.action_mask = lambda time: tf.stack([~broken(time)] * 2, axis=1)
    assert_fault_leaves_the_agent_clean(
        stub_agent(env, xla=True), env, f"Env 2, step 21: `{field}`"
    )


@pytest.mark.slow
def test_an_all_false_mask_is_accepted_on_a_terminal_step_of_a_compiled_env():
    env = TensorCounter()
    env.action_mask = lambda time: tf.stack([time < 3] * 2, axis=1)
    assert np.isfinite(small_agent(env).fit(env, 512, verbose=0).history["loss"]).all()


def test_a_float_outside_its_bounds_is_a_warning(counter_agent):
    env = gymnasium.wrappers.TransformObservation(
        Counter(), lambda x: x - 1, Counter.observation_space
    )
    with pytest.warns(UserWarning, match="`observation` is -1.0, outside its space") as caught:
        counter_agent.evaluate(env)
    assert len(caught) == 1


def test_an_envs_own_exception_is_passed_on(counter_agent):
    env = Sabotaged(Counter(), 5, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="Raised by env 0 in step 5"):
        counter_agent.fit(env, 100, verbose=0)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", Bandit(action_space=UNIT)])
@pytest.mark.slow
def test_divergence_is_not_blamed_on_the_env_or_exported(env, tmp_path):
    agent = small_agent(env)
    agent.policy.actor.weights[0].assign(np.full(agent.policy.actor.weights[0].shape, np.nan))
    with pytest.raises(FloatingPointError, match="Training has diverged"):
        agent.fit(env, 1000, verbose=0)
    with pytest.raises(ValueError, match="is not finite"):
        agent.export(tmp_path)
    assert not list(tmp_path.iterdir())
