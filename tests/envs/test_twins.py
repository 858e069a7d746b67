import numpy as np
import pytest
import tensorflow as tf

import agents_tk as atk
from agents_tk.envs import registry

TWINS = [name for name in registry.COMPILED if registry.has_twin(name)]
SEED = tf.constant([0, 1])


def pumping_action(name, observation, space):
    """Pushes along the motion, which reaches the goals, walls and speed limits."""
    forward = observation[-1] > 0
    if name.startswith(("Pendulum", "MountainCarContinuous")):
        return space.high if forward else space.low
    return (space.n - 1) * int(forward)


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.slow
def test_twin_agrees_with_gymnasium_at_every_step(name):
    real, twin = registry.find_factory(name, use_twin=False)(), atk.envs.make(name)
    assert (twin.observation_space, twin.action_space) == (
        real.observation_space,
        real.action_space,
    )
    assert twin.max_episode_steps == real.spec.max_episode_steps
    real.action_space.seed(0)
    states, elapsed, actions, results = [], [], [], []
    for episode in range(8):
        observation, _ = real.reset(seed=episode)
        for time in range(1000):
            action = real.action_space.sample()
            if episode % 2:
                action = pumping_action(name, observation, real.action_space)
            states.append(np.float32(real.unwrapped.state))
            elapsed.append(time)
            actions.append(action)
            observation, *result, _ = real.step(action)
            results.append((observation.copy(), *result))
            if any(result[1:]):
                break

    # Each step starts from Gymnasium's state, since rounding grows without bound in a chaotic env.
    state = tf.constant(np.array(states)), tf.constant(elapsed, tf.int64)
    step = tf.function(twin.step, jit_compile=True)
    _, *actual = step(state, tf.constant(np.array(actions, real.action_space.dtype)), SEED)
    expected = [np.array(column) for column in zip(*results, strict=True)]
    np.testing.assert_allclose(actual[0], expected[0], atol=2e-4, rtol=1e-4)
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-4, rtol=1e-4)
    np.testing.assert_array_equal(actual[2], expected[2])
    np.testing.assert_array_equal(actual[3], expected[3])
    assert expected[2].any() != (name == "Pendulum-v1")


@pytest.mark.parametrize("name", TWINS)
def test_twin_starts_as_gymnasium_does(name):
    real = registry.find_factory(name, use_twin=False)()
    expected = np.array([real.reset(seed=seed)[0] for seed in range(3000)])
    _, actual = atk.envs.make(name).reset(3000, SEED)
    levels = [0, 0.25, 0.5, 0.75, 1]
    gaps = np.abs(np.quantile(actual, levels, axis=0) - np.quantile(expected, levels, axis=0))
    assert (gaps <= 0.06 * np.ptp(expected, axis=0)).all()


@pytest.mark.parametrize("name", registry.COMPILED)
@pytest.mark.slow
def test_built_in_envs_pass_the_checker(name):
    assert atk.envs.check_env(atk.envs.make(name), steps=120).faults == []


def test_grid_world_moves_masks_and_pays():
    env = atk.envs.GridWorld(["..#", "#.G"])
    cells = tf.constant([0, 1, 4], tf.int64)
    assert env.action_mask(cells).numpy().astype(int).tolist() == [
        [0, 1, 0, 0],
        [0, 0, 1, 1],
        [1, 1, 0, 0],
    ]
    _, observation, reward, terminated, _ = env.step(cells, tf.constant([2, 2, 1]), SEED)
    assert observation.numpy().tolist() == [0, 4, 5]
    assert reward.numpy() == pytest.approx([-0.01, -0.01, 1])
    assert terminated.numpy().tolist() == [False, False, True]
    assert set(env.reset(100, SEED)[1].numpy()) == {0, 1, 4}


@pytest.mark.parametrize("layout", [["..", "G"], ["..."], [".x", "G."], [".#G"], "..G"])
def test_grid_world_refuses_bad_layouts(layout):
    with pytest.raises(ValueError, match="Received: layout="):
        atk.envs.GridWorld(layout)
