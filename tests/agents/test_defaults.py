"""Defaults that follow the task, and how a new agent explores."""

import keras
import numpy as np
import pytest
from gymnasium import spaces

import agents_tk as atk
import exporters
from agents_tk.core.specs import EnvSpec
from tests.helpers import DATA, Stub, small_agent

VECTOR, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (6, 6, 1), np.uint8)
CHOICE = spaces.Discrete(2)
# Integers of a wide range are drawn from a Gaussian.
FEW_INTEGERS, MANY_INTEGERS = (spaces.Box(0, x, (3,), np.int32) for x in (5, 1000))


class Stop(keras.callbacks.Callback):
    def on_train_begin(self, logs):
        raise InterruptedError


def begin(agent, env, steps):
    with pytest.raises(InterruptedError):
        agent.fit(env, steps, callbacks=[Stop()], verbose=0)
    return agent.settings


@pytest.mark.parametrize(
    ("action", "bonus"),
    [
        (CHOICE, 0.01),
        (FEW_INTEGERS, 0.01),
        (MANY_INTEGERS, 0),
        (VECTOR, 0),
        (spaces.Tuple([CHOICE, VECTOR]), 0),
    ],
)
def test_only_discrete_actions_get_an_entropy_bonus(action, bonus):
    agent = atk.PPO(spec := EnvSpec.from_spaces(VECTOR, action))
    assert agent.settings.entropy_coefficient == bonus
    assert atk.PPO(spec, entropy_coefficient=0.5).settings.entropy_coefficient == 0.5
    agent.set_parameter("entropy_coefficient", 0.5)
    agent.set_parameter("entropy_coefficient", "auto")
    assert agent.settings.entropy_coefficient == bonus


def test_exploration_lasts_for_a_share_of_the_first_fit():
    sac = atk.SAC(env := "Pendulum-v1", hidden_units=(), replay_capacity=20_000)
    found = [begin(sac, env, steps).warmup_steps for steps in (5000, 30_000, 10**6)]
    assert found == [1000, 3000, 5000]
    sac.set_parameter("warmup_steps", 5000)
    assert begin(sac, env, 30_000).warmup_steps == 5000
    dqn = atk.DQN(env := "CartPole-v1", hidden_units=())
    assert [begin(dqn, env, x).epsilon_decay_steps for x in (100, 10**5)] == [5000, 15_000]
    assert begin(atk.DQN.from_preset(env, steps=200_000), env, 100).epsilon_decay_steps == 30_000


@pytest.mark.slow
def test_a_later_fit_and_a_longer_resumed_run_keep_what_the_first_chose(tmp_path):
    def make(warmup_steps="auto"):
        return small_agent("Pendulum-v1", kind="SAC", warmup_steps=warmup_steps)

    def fit(agent, steps):
        stops = [atk.callbacks.Checkpoint(tmp_path), atk.callbacks.TimeBudget(1e-9)]
        agent.fit("Pendulum-v1", steps, callbacks=stops, verbose=0)
        return agent.settings.warmup_steps

    assert (fit(agent := make(), 10_000), fit(agent, 90_000), fit(make(), 90_000)) == (1000,) * 3
    assert fit(make(2000), 90_000) == 2000


@pytest.mark.parametrize("kind", [atk.SAC, atk.TD3])
def test_replay_agents_correlate_their_noise_only_for_one_or_two_elements(kind):
    def steps(action, **settings):
        spec = EnvSpec.from_spaces(VECTOR, action)
        return kind(spec, hidden_units=(), **settings).settings.correlated_steps

    pair = spaces.Box(-1, 1, (2,))
    actions = pair, VECTOR, spaces.Tuple([pair, pair]), spaces.Box(-1, 1, (2, 2)), MANY_INTEGERS
    assert [steps(x) for x in actions] == [10_000, 0, 0, 0, 0]
    assert steps(VECTOR, correlated_steps=50) == 50


def correlation(agent):
    actions = agent.collect("Pendulum-v1", 64 * 100, num_envs=64).transitions.action.numpy()
    return np.corrcoef(actions[1:].ravel(), actions[:-1].ravel())[0, 1], actions.std()


# The standard deviations are those of a standard normal, and of a uniform from -1 to 1.
@pytest.mark.parametrize(("kind", "size"), [(Stub, 1.0), ("SAC", 3**-0.5)])
def test_noise_keeps_its_direction_at_first_and_its_size_throughout(kind, size):
    settings = {"warmup_steps": 20_000} if kind == "SAC" else {}
    agent = small_agent("Pendulum-v1", kind=kind, correlated_steps=100, **settings)
    assert correlation(agent) == pytest.approx((0.9, size), abs=0.08)
    agent.train_on_rollout(agent.collect("Pendulum-v1", 128, num_envs=64))
    assert correlation(agent) == pytest.approx((0, size), abs=0.05)


def test_standardised_pixels_leave_a_still_background_out(tmp_path):
    agent = atk.PPO(EnvSpec.from_spaces(IMAGE, CHOICE), seed=0, standardize_pixels=True)
    images = np.full((4, 6, 6, 1), 87, np.uint8)
    images[:2, 0, 0] = 187
    agent.policy.normalizer.update(images, np.ones(4, np.float32))
    expected = np.zeros(images.shape, np.float32)
    expected[:, 0, 0, 0] = [1, 1, -1, -1]
    features = agent.policy.encoder.image_networks[0](expected)
    step = agent.policy.example_step(4)._replace(observation=images)
    np.testing.assert_allclose(agent.policy.features(step, ())[0], features, atol=1e-6)
    served = exporters.load_policy(agent.export(tmp_path))
    ours, theirs = (x.act_with_info(images)[2]["probabilities"] for x in (agent, served))
    np.testing.assert_allclose(theirs, ours, atol=1e-6)


def test_agents_from_before_keep_their_ways():
    dqn, sac = (
        keras.saving.load_model(DATA / f"version-1/{x}/agent.keras") for x in ("dqn", "sac")
    )
    assert (dqn.settings.layer_normalization, dqn.settings.n_step) == (False, 3)
    assert (sac.settings.correlated_steps, sac.settings.temperature) == (0, 1)


def test_a_script_that_resumes_an_earlier_run_keeps_that_runs_defaults(tmp_path):
    def make():
        memory = {"recurrent": "gru", "recurrent_units": 2}
        return atk.PPO("GridWorld-v0", hidden_units=[3], clip_range=0.1, **memory)

    agent = atk.CheckpointManager(DATA / "version-1/run/checkpoints").load_checkpoint(make())
    (manager := atk.CheckpointManager(tmp_path)).save_checkpoint(agent)
    for x in (agent.settings, manager.load_checkpoint(make()).settings):
        assert (x.discount, x.entropy_coefficient, x.anneal_learning_rate) == (0.99, 0, False)
        assert x.clip_range == 0.1


def test_a_checkpoint_that_does_not_fit_names_the_setting_to_give(tmp_path):
    manager = atk.CheckpointManager(tmp_path)
    manager.save_checkpoint(atk.DQN("CartPole-v1", layer_normalization=False))
    with pytest.raises(ValueError, match="was made, with layer_normalization=False, or use"):
        manager.load_checkpoint(atk.DQN("CartPole-v1"))
