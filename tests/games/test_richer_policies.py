"""The layers for entities, and PPO's options for actions, critics and rewards."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import agents_tk as atk
import exporters
from examples.entities import ROOM, Nearest, make_network
from tests.helpers import features_of, small_agent
from tests.simulating import disturb
from tests.toy_envs import UNIT, Bandit

SEED = tf.constant([0, 0])


@pytest.mark.slow
def test_order_and_padding_do_not_change_a_pointers_choice(tmp_path):
    env, generator = Nearest(2, 9), np.random.default_rng(0)
    agent = small_agent(env, network=make_network())
    agent.fit(env, 1, num_envs=4, verbose=0)
    agent.save(tmp_path / "agent.keras")
    policy = exporters.load_policy(
        keras.saving.load_model(tmp_path / "agent.keras").export(tmp_path / "policy")
    )
    seen = tf.nest.map_structure(np.asarray, env.reset(64, SEED)[1])
    order, is_present = generator.permutation(ROOM), seen["present"] > 0
    points = np.where(is_present[..., None], seen["points"], 1e6 * generator.random((64, ROOM, 2)))
    moved = seen | {"points": points[:, order], "present": seen["present"][:, order]}
    chosen = policy.act(seen, action_mask=np.ones_like(is_present))[0]
    assert is_present[np.arange(64), chosen].all()
    assert len(set(chosen)) > 3
    assert order[agent.act(moved, action_mask=is_present[:, order])[0]].tolist() == chosen.tolist()


def test_attention_is_finite_with_nobody_there_and_film_by_hand():
    entities, nobody = tf.ones((1, 3, 2)), tf.zeros((1, 3))
    encoded = atk.layers.SetEncoder(4, 2)(entities, nobody)
    assert np.isfinite(atk.layers.TargetAttention(4, 2)(tf.ones((1, 5)), encoded, nobody)).all()
    film = atk.layers.FiLM()
    np.testing.assert_array_equal(film(entities, tf.ones((1, 1))), entities)
    film.set_weights([np.float32([[1, 2, 3, 4]]), np.zeros(4)])
    assert film(entities, 2 * tf.ones((1, 1)))[0].numpy().tolist() == [[3 + 6, 5 + 8]] * 3


def test_a_composite_action_is_drawn_as_log_prob_says_and_never_against_a_mask():
    action_space = spaces.Tuple((spaces.MultiDiscrete([2, 3]), spaces.Discrete(3)))
    agent = small_agent(
        atk.EnvSpec.from_spaces(UNIT, action_space, masked=True), autoregressive=True
    )
    for seed in range(6):
        disturb(agent, seed)
    mask, draws = np.array([1, 1, 1, 0, 1, 0, 1, 1], bool), 40_000
    drawn = agent.act(
        np.full((draws, 1), 0.5), action_mask=np.tile(mask, (draws, 1)), greedy=False
    )[0]
    counts = np.bincount(np.ravel_multi_index(np.column_stack(drawn).T, (2, 3, 3)), minlength=18)
    every = np.int32(list(itertools.product(range(2), range(3), range(3))))
    action, features = (every[:, :2], every[:, 2:]), tf.tile(features_of(agent, [0.5]), (18, 1))
    distribution = agent.policy.distribution(features, tf.constant(np.tile(mask, (18, 1))), action)
    expected = np.exp(distribution.log_prob(action))
    np.testing.assert_allclose(counts / draws, expected, atol=0.01)
    assert not counts[(every[:, 1] == 1) | (every[:, 2] == 0)].any()
    # The last head's chances depend on the choices before it.
    joint = expected.reshape(6, 3)[[0, 2, 3, 5]]
    assert np.ptp(joint[:, 1] / joint.sum(1)) > 0.1


@pytest.mark.slow
def test_an_autoregressive_policy_learns_to_agree_with_itself_while_it_varies(tmp_path):
    def make_env():
        return Bandit(action_space=spaces.MultiDiscrete([3, 3]), reward=lambda _, x: x[0] == x[1])

    agent = small_agent(make_env, autoregressive=True, learning_rate=0.02, entropy_coefficient=0.2)
    agent.fit(make_env, 6000, verbose=0)
    action, _ = exporters.load_policy(agent.export(tmp_path)).act(np.zeros((999, 1)), greedy=False)
    assert (action[:, 0] == action[:, 1]).mean() > 0.9
    assert np.bincount(action[:, 0]).max() < 700


class Luck(atk.TensorEnv):
    """One part of the reward is for the right answer, and one is luck that the actor cannot see."""

    observation_space = spaces.Dict(
        cue=spaces.Discrete(2), privileged=UNIT, reward_parts=spaces.Box(-9, 9, (2,))
    )
    action_space = spaces.Discrete(2)

    def reset(self, batch_size, seed):
        numbers = tf.random.stateless_uniform((batch_size, 2), seed, -1, 1)
        state = {"cue": tf.cast(numbers[:, 0] > 0, tf.int64), "privileged": numbers[:, 1:]}
        return state, state | {"reward_parts": 0 * numbers}

    def step(self, state, action, seed):
        parts = tf.stack(
            [tf.cast(action == state["cue"], tf.float32), 3 * state["privileged"][:, 0]], 1
        )
        return state, state | {"reward_parts": parts}, tf.reduce_sum(parts, 1), True, False


@pytest.mark.slow
def test_a_privileged_critic_values_each_part_and_none_of_that_is_exported(tmp_path):
    settings = {"learning_rate": 0.01, "normalize_rewards": False, "max_gradient_norm": None}
    agent = small_agent(Luck(), privileged=True, reward_parts=True, update_epochs=8, **settings)
    agent.fit(Luck(), 10_000, verbose=0)
    step = agent.policy.example_step(2)
    step.observation["privileged"] = tf.constant([[-0.5], [0.5]])
    values = agent.policy.value(agent.policy.features(step, ())[0], step.observation)
    np.testing.assert_allclose(values, [[1, -1.5], [1, 1.5]], atol=0.2)
    policy = exporters.load_policy(path := agent.export(tmp_path))
    assert list(
        tf.saved_model.load(path).signatures["serving_default"].structured_input_signature[1]
    ) == ["observation_cue"]
    assert policy.act({"cue": [0, 1]})[0].tolist() == [0, 1]
    assert atk.evaluate(policy, Luck()) == agent.evaluate(Luck())
    with pytest.raises(ValueError, match="has the key 'privileged'"):
        atk.PPO("CartPole-v1", privileged=True)
