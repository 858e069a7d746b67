import functools
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import agents_tk as atk
import exporters
from agents_tk.algorithms import anchoring
from agents_tk.collectors.base import example_transition
from agents_tk.core.tensors import split_axes
from tests import every_agent
from tests.contract.conftest import Kit
from tests.helpers import same_weights, small_agent, value_of
from tests.simulating import disturb
from tests.toy_envs import TWO, UNIT, Bandit, Vault

PLACES = np.random.default_rng(0).uniform(-1, 1, (400, 1))
RIGHT = (PLACES[:, 0] > 0).astype(int)


def clone(agent, demonstrations, epochs=10, **options):
    optimizer = keras.optimizers.Adam(0.02)
    options = {"epochs": epochs, "optimizer": optimizer, "verbose": 0} | options
    return atk.imitate(agent, demonstrations, **options).history


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "space", "left", "right", "settings"),
    [
        ("IMPALA", spaces.MultiBinary((2, 1)), [[0], [1]], [[1], [1]], {}),
        (
            "PPO",
            spaces.MultiDiscrete([2, 3], start=[4, 0]),
            [4, 2],
            [5, 0],
            {"autoregressive": True},
        ),
        ("PPO", spaces.Box(-np.inf, np.inf, (1,)), [-3.0], [2.0], {}),
        ("SAC", spaces.Box(2, 7, (1,)), [3.0], [7.0], {}),
        ("TD3", spaces.Box(2, 7, (1,)), [3.0], [6.0], {}),
        ("DQN", spaces.MultiDiscrete([2, 3]), [0, 2], [1, 0], {}),
    ],
)
def test_every_kind_of_policy_and_action_is_cloned(kind, space, left, right, settings):
    agent = small_agent(Bandit(action_space=space), kind=kind, **settings)
    clone(agent, (PLACES, np.array([left, right])[RIGHT]), epochs=20)
    np.testing.assert_allclose(agent.act([[-0.6], [0.6]])[0], [left, right], atol=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["PPO", "Dreamer"])
def test_a_memory_is_cloned_from_a_recording_and_exported(kind, vault_expert, tmp_path):
    atk.evaluate(vault_expert, Vault, episodes=60, record=tmp_path / "vault.npz")
    # Each episode is two pieces, so the second must start from the memory of the first.
    own = {"recurrent": "lstm"} if kind == "PPO" else {"latents": 4}
    agent = getattr(atk, kind)(Vault, seed=0, recurrent_units=16, sequence_length=3, **own)
    history = clone(agent, tmp_path / "vault.npz", epochs=25)
    assert history["val_accuracy"][-1] == 1
    assert history["val_action_error"][-1] < 0.1
    policy = exporters.load_policy(agent.export(tmp_path)) if kind == "PPO" else agent
    assert atk.evaluate(policy, Vault)["episode_return"] > 1.9


def test_the_loss_is_the_likelihood_and_whole_episodes_are_held_out():
    agent = small_agent(Bandit(), hidden_units=())
    agent.policy.actor.set_weights([np.zeros((1, 2)), np.log([0.2, 0.8])])
    episodes = [(PLACES[:7], np.ones(7, int)), (PLACES[:3], np.zeros(3, int))]
    logs = clone(agent, episodes, 1, optimizer=keras.optimizers.SGD(0.0), batch_size=2)
    assert sorted(logs["loss"] + logs["val_loss"]) == pytest.approx(
        [-math.log(0.8), -math.log(0.2)]
    )
    assert agent.policy.normalizer.count.numpy() == (7 if logs["accuracy"] == [1] else 3)


@pytest.mark.slow
def test_keras_callbacks_stop_it_and_save_the_agent_and_a_seed_fixes_it(tmp_path):
    def run(*callbacks):
        # The held-out end contradicts the rest, so the first epoch is the best.
        actions = np.concatenate([RIGHT[:360], 1 - RIGHT[360:]])
        stop = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
        history = clone(
            agent := small_agent(Bandit()), (PLACES, actions), callbacks=[stop, *callbacks]
        )
        assert len(history["loss"]) == 3
        return agent

    agent = run(keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True))
    for other in (keras.saving.load_model(tmp_path / "best.keras"), run()):
        assert same_weights(other.get_weights(), agent.get_weights())
    with pytest.raises(TypeError, match="TimeBudget needs an env's steps"):
        clone(agent, (PLACES, RIGHT), callbacks=[atk.callbacks.TimeBudget(1)])


@pytest.mark.slow
def test_a_warm_up_trains_the_critic_and_holds_all_that_acts():
    env = functools.partial(Bandit, reward=lambda _, action: action)
    encoder = keras.Sequential([keras.layers.Dense(4)])
    settings = {"update_epochs": 30, "learning_rate": 0.01, "normalize_rewards": False}
    agent = small_agent(env, xla=True, encoder=encoder, critic_warmup_steps=1024, **settings)
    clone(agent, (PLACES, RIGHT))

    def acting():
        normalizer = agent.policy.normalizer
        parts = normalizer.means, normalizer.variances, encoder.weights, agent.policy.actor.weights
        return [weight.numpy() for part in parts for weight in part]

    cloned = acting()
    agent.fit(env, 1024, verbose=0)
    assert same_weights(cloned, acting())
    assert value_of(agent, [0.8]) == pytest.approx(1, abs=0.1)
    agent.fit(env, 1, verbose=0)
    assert not same_weights(cloned[-2:], acting()[-2:])

    inputs = keras.Input((1,))
    network = keras.Model(inputs, [keras.layers.Dense(size)(inputs) for size in (2, 1)])
    shared = small_agent(Bandit(UNIT, TWO), network=network, critic_warmup_steps=1)
    with pytest.raises(ValueError, match="needs a critic apart from the actor"):
        shared.fit(Bandit(), 1)


@pytest.mark.slow
def test_a_validation_part_may_be_smaller_than_a_batch_and_shorter_than_a_piece():
    agent = small_agent(Bandit(), recurrent="gru", recurrent_units=2)
    history = clone(agent, (PLACES[:100], RIGHT[:100]), 1)
    assert 0 < history["val_loss"][0] < 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["PPO", "PQN", "DQN", "SAC", "TD3"])
def test_the_first_updates_keep_a_clone_and_later_ones_may_leave_it(kind, tmp_path):
    """The env pays for the opposite of the demonstrations, which no noise could outdo."""
    kit = Kit(kind)
    shown = RIGHT if kit.discrete else RIGHT[:, None] - 0.5

    def reward(observation, action):
        return -np.sign(observation[0]) * (np.sum(action) - 0.5 * kit.discrete)

    def sides():
        return (np.ravel(agent.act([[-0.6], [0.6]])[0]) > 0).tolist()

    env = functools.partial(Bandit, action_space=kit.action_space, reward=reward)
    agent = kit.learner(env, learning_rate=0.01, anchor_steps=10**6)
    clone(agent, (PLACES, shown))
    agent.fit(env, 1280, num_envs=4, epochs=1, verbose=0)
    assert sides() == [False, True]

    agent.save(tmp_path / "agent.keras")
    anchor = keras.saving.load_model(tmp_path / "agent.keras").policy.anchor
    assert anchor.start == 0
    assert same_weights(anchor.weights, agent.policy.anchor.weights)

    agent.set_parameter("anchor_steps", 1280)
    agent.fit(env, 1920, num_envs=4, epochs=1, verbose=0)
    assert (sides(), agent.policy.anchor.weights) == ([True, False], ())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"), [("DQN", {"recurrent": "gru"}), ("Dreamer", {"imagined_steps": 2})]
)
def test_the_pull_on_a_memory_starts_at_nothing_and_fades(kind, settings):
    agent = every_agent.make(kind, Bandit(), sequence_length=2, warmup_steps=0, **settings)
    agent.compile(jit_compile=False)
    clone(agent, (PLACES[:40], RIGHT[:40]), 1)
    agent.prepare(1)
    rows = split_axes(example_transition(agent.policy, 6), 2)
    sequences = rows.step, agent.policy.initial_state(3), rows.action, tf.ones(6)
    pull = functools.partial(anchoring.pull, agent.policy)
    assert float(pull(0.0, *sequences)) == pytest.approx(0, abs=1e-5)
    agent.fit(Bandit(), 1, verbose=0)
    disturb(agent, 0)
    first, halfway, last = (float(pull(x, *sequences)) for x in (0.0, 0.5, 1.0))
    assert (first / halfway, last) == (pytest.approx(300**0.5, rel=1e-4), 0)
