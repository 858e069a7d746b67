"""Counting updates, warming up, targets and storage, which all replay agents share."""

import sys
import time
import weakref

import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import layers

import agents_tk as atk
from agents_tk.buffers import memory_limits
from agents_tk.buffers.columns import Frames
from exporters.runtime.internals import concrete_functions
from tests import internals
from tests.agents.test_user_networks import space_and_encoder
from tests.helpers import all_weights, rewinder, same_weights, small_agent
from tests.toy_envs import TWO, UNIT, Bandit, TensorCounter

ENV = TensorCounter()
PIXELS = spaces.Box(0, 255, (4, 36, 36), np.uint8)


def dqn(env=ENV, **settings):
    return small_agent(env, kind="DQN", **settings)


@pytest.mark.parametrize("num_envs", [1, 5])
@pytest.mark.slow
def test_updates_follow_env_steps_whatever_the_number_of_envs(num_envs):
    agent = dqn(updates_per_step=0.15, rollout_length=2, warmup_steps=0)
    agent.fit(ENV, 110, num_envs=num_envs, verbose=0)
    assert agent.updates.numpy() == agent.optimizer.iterations.numpy() == 16


@pytest.mark.slow
def test_an_emptied_buffer_warms_up_again_without_random_actions():
    agent = dqn(warmup_steps=96, epsilon_decay_steps=1)
    assert len(agent.fit(ENV, 128, num_envs=2).history["loss"]) == 2
    agent.buffer().clear()
    with pytest.warns(UserWarning, match="Replay has restarted empty, and warms up for 96 steps"):
        history = agent.fit(ENV, 96, num_envs=3, verbose=0).history
    assert len(history["loss"]) == 1
    assert history["epsilon"] == pytest.approx([0.02] * 2)


def test_the_target_moves_by_its_rate_once_a_period():
    encoder = keras.Sequential([layers.Dense(3), layers.BatchNormalization()])
    rewind = rewinder(agent := dqn(encoder=encoder, target_update_period=2))
    for rate in (1, 0.25):
        rewind().set_parameter("target_update_rate", rate)
        start = encoder.get_weights() + agent.policy.network.get_weights()
        agent.fit(ENV, 16, num_envs=1, verbose=0)
        assert same_weights(agent.target.get_weights(), start)
        agent.fit(ENV, 16, num_envs=1, verbose=0)
        now = encoder.get_weights() + agent.policy.network.get_weights()
        assert not same_weights(start, now)
        for copy, old, new in zip(agent.target.get_weights(), start, now, strict=True):
            np.testing.assert_allclose(copy, old + rate * (new - old), atol=1e-7)


# Those with weights that no gradient trains, or with a state. PPO's tests have the rest.
@pytest.mark.parametrize(
    "names", [["dropout and batch norm", "recurrent layers", "spectral norm"], ["lookup table"]]
)
@pytest.mark.slow
def test_an_encoder_with_stock_layers_has_a_target_and_is_saved(names, tmp_path):
    keras.utils.set_random_seed(0)
    space, encoder, parts = space_and_encoder(*names)

    def make():
        return Bandit(space, UNIT, lambda _, action: action[0], length=2)

    agent = small_agent(make, "auto", "TD3", encoder=encoder, rollout_length=4)
    # No layer of a joined encoder may spare the others XLA.
    assert agent.jit_compile or len(parts) == 1
    before = [part.get_weights() for part in parts]
    assert np.isfinite(agent.fit(make, 128, verbose=0).history["loss"]).all()
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    assert not any(map(same_weights, before, [part.get_weights() for part in parts]))
    assert same_weights(all_weights(agent), all_weights(loaded))


@pytest.mark.slow
def test_host_and_device_storage_train_alike_even_if_the_host_is_slow(monkeypatch):
    cut = Frames.cut
    monkeypatch.setattr(Frames, "cut", lambda *arguments: time.sleep(0.03) or cut(*arguments))

    def train(storage):
        def make():
            return Bandit(spaces.Dict(screen=PIXELS, speed=UNIT), TWO, length=3)

        agent = dqn(make, xla="auto", pixel_storage=storage, replay_capacity=40, rollout_length=4)
        agent.fit(make, 96, num_envs=2, verbose=0)
        assert not agent.jit_compile
        (function,) = concrete_functions(agent.train_function)
        on_device = [v.dtype for v in function.variables if v.shape[1:] == PIXELS.shape]
        assert on_device == ["uint8"] * 2 * (storage == "device")
        return all_weights(agent)

    assert same_weights(train("auto"), train("device"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"replay_capacity": 10**12}, r"1,000,000,000,000 needs [\d,.]+ GB of memory"),
        ({"replay_capacity": 100}, "`replay_capacity` is 100, but 16 env.* 256 steps at once"),
        ({"replay_capacity": 5}, "`warmup_steps` is 8, but `replay_capacity` is only 5"),
        ({"xla": True}, 'XLA cannot reach .* `pixel_storage="device"`'),
    ],
)
def test_impossible_replay_is_refused_before_any_step(settings, message):
    def make():
        return Bandit(PIXELS, reward=lambda *_: pytest.fail("stepped"))

    with pytest.raises(ValueError, match=message):
        dqn(make, **settings).fit(make, 1)


@pytest.mark.slow
def test_images_that_are_no_stack_are_refused_once_they_show_it(monkeypatch):
    monkeypatch.setattr(memory_limits, "free_host_bytes", lambda: 3 * 10**9)
    env = Bandit(PIXELS, length=1000)
    agent = dqn(env, replay_capacity=10**6, warmup_steps=1000)
    with pytest.raises(ValueError, match=r"needs 5\.5 GB"):
        agent.fit(env, 640, verbose=0)
    assert agent.env_steps.numpy() == 64


@pytest.mark.slow
def test_a_refused_fit_keeps_the_buffer_and_a_regrouped_buffer_frees_the_old():
    agent = dqn()
    agent.fit(ENV, 64, num_envs=2, verbose=0)
    with pytest.raises(ValueError, match="does not match"):
        agent.fit(ENV, 64, num_envs=3, validation_env="CartPole-v1")
    assert agent.buffer().size() == 64
    storage = weakref.ref(internals.storage_of(agent.buffer()))
    agent.prepare(3)
    assert (storage(), agent.buffer().size()) == (None, 66)


def test_weights_loaded_before_training_reach_the_target():
    network = keras.Sequential([keras.Input((1,)), layers.Dense(2)])
    agent, loaded = dqn(network=network), [np.float32([[5, 6]]), np.float32([7, 8])]
    network.set_weights(loaded)
    agent.fit(ENV, 16, num_envs=1, verbose=0)
    assert same_weights(agent.target.get_weights(), loaded)


@pytest.mark.slow
def test_atari_trains_on_standard_frames():
    env = atk.envs.make_atari("ALE/Pong-v5")
    env.reset(seed=0)
    start = env.unwrapped.ale.getEpisodeFrameNumber()
    observation = env.step(0)[0]
    assert env.unwrapped.ale.getEpisodeFrameNumber() - start == 4
    assert (observation.shape, observation.dtype) == ((4, 84, 84), np.uint8)
    agent = dqn("ALE/Pong-v5", xla="auto")
    assert agent.fit("ALE/Pong-v5", 64, num_envs=2, verbose=0).history["loss"][-1] > 0
    assert env.action_space.contains(agent.act(observation)[0])
    with pytest.raises(ValueError, match="Did you mean `ALE/Pong-v5`"):
        atk.DQN("ALE/Pang-v5")


def test_atari_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(ImportError, match=r"agents-tk\[atari\]"):
        atk.DQN("ALE/Pong-v5")
