"""What else is in the info, and its units."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import agents_tk as atk
import exporters
from tests.agents.test_sac_and_td3 import constant_actor, linear_critic
from tests.every_agent import make
from tests.helpers import small_agent
from tests.toy_envs import TWO, UNIT, Bandit

SPEC = atk.EnvSpec.from_spaces(UNIT, TWO)


def constant(*values):
    return keras.layers.Dense(len(values), None, True, "zeros", keras.initializers.Constant(values))


def info_of(policy, mask=None, observation=(0.5,)):
    return {k: x.tolist() for k, x in policy.act_with_info(observation, None, mask)[2].items()}


def ppo_with_a_value_of_two(**settings):
    inputs = keras.Input((1,))
    network = keras.Model(inputs, [constant(0.0, np.log(3))(inputs), constant(2.0)(inputs)])
    return atk.PPO(SPEC, network=network, **settings)


def test_a_q_policy_has_a_column_for_each_combination():
    spec = atk.EnvSpec.from_spaces(UNIT, spaces.MultiDiscrete([2, 3]), masked=True)
    agent = atk.DQN(spec, network=constant(1.0, 9.0, 2.0, 4.0, 8.0, 3.0), replay_capacity=2000)
    agent.policy.epsilon.assign(0.2)
    assert agent.act([0.5], None, mask := [1, 1, 1, 0, 1])[0].tolist() == [1, 0]
    assert info_of(agent, mask) == {
        "log_probability": 0,
        "probabilities": pytest.approx([0.05, 0, 0.05, 0.85, 0, 0.05]),
        "q_values": [1, 9, 2, 4, 8, 3],
        "advantages": [-3, 5, -2, 0, 4, -1],
        "value": 4,
    }


def test_probabilities_are_laid_out_as_the_mask_is():
    space = spaces.Tuple([spaces.MultiDiscrete([2, 3]), UNIT, spaces.MultiBinary(1)])
    inputs, outputs = keras.Input((1,)), np.log([1, 3, 1, 5, 4, 1, 9, 1])
    network = keras.Model(inputs, [constant(*outputs)(inputs), constant(0.0)(inputs)])
    agent = atk.PPO(atk.EnvSpec.from_spaces(UNIT, space, masked=True), network=network)
    found = info_of(agent, [1, 1, 1, 0, 1, 1, 1])["probabilities"]
    assert found == pytest.approx([0.25, 0.75, 0.2, 0, 0.8, 0.9, 0.1])


def test_a_value_is_in_the_envs_units():
    agent = ppo_with_a_value_of_two(discount=0.9)
    offset = agent.reward_offset
    agent.reward_scaler.mean_square.assign(25)
    offset.value.assign(100)
    assert info_of(agent)["value"] == pytest.approx(2 * 5 + 100 / (1 - 0.9))
    agent.set_parameter("discount", 1.0)
    assert "value" not in info_of(agent)
    offset.any_terminated.assign(1)
    for length, paid, expected in (1, 100, 110), (30, 0, 10), (30, 100, None):
        offset.length.assign(length)
        offset.value.assign(paid)
        assert info_of(agent).get("value") == expected
    agent.set_parameter("normalize_rewards", False)
    assert info_of(agent)["value"] == 2


@pytest.mark.slow
def test_values_are_left_out_while_their_offset_depends_on_the_steps_left(tmp_path):
    agent = atk.DQN(SPEC, network=constant(1.0, 3.0), discount=0.5, replay_capacity=2000)
    agent.reward_unit.largest.assign(0.25)
    agent.reward_unit.any_gain.assign(1)
    offset = agent.reward_offset
    offset.value.assign(100)
    offset.length.assign(30)
    saver = exporters.PolicySaver(agent.policy)
    always = {"advantages": [-0.5, 0], "log_probability": 0, "probabilities": [0.5, 0.5]}
    values = {"q_values": [200.25, 200.75], "value": 200.75}
    for is_finite, expected in (1, always), (0, always | values):
        offset.any_terminated.assign(is_finite)
        saver.save(folder := tmp_path / str(is_finite))
        assert info_of(agent) == info_of(exporters.load_policy(folder)) == expected


@pytest.mark.slow
def test_a_saver_takes_up_the_present_units_also_under_a_schedule(tmp_path):
    agent = ppo_with_a_value_of_two(discount=atk.schedules.Linear(0.5, 0.9, 100))
    saver = exporters.PolicySaver(agent.policy)
    agent.reward_scaler.mean_square.assign(9)
    agent.reward_offset.value.assign(100)
    assert info_of(exporters.load_policy(saver.export(tmp_path))) == {
        "log_probability": 0,
        "probabilities": pytest.approx([0.25, 0.75]),
        "value": pytest.approx(2 * 3 + 100 / (1 - 0.5)),
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DQN", "PQN"])
def test_learnt_q_values_are_the_rewards_however_large(kind):
    env = functools.partial(Bandit, reward=lambda _, action: 50_000 + 1000 * action)
    settings = {"updates_per_step": 0.25} if kind == "DQN" else {"update_epochs": 8}
    agent = small_agent(env, kind=kind, learning_rate=0.01, **settings)
    agent.fit(env, 1500, num_envs=4, verbose=0)
    assert agent.reward_offset.value.numpy() > 0
    assert agent.reward_unit.unit().numpy() > 100
    assert info_of(agent)["q_values"] == pytest.approx([50_000, 51_000], abs=200)


@pytest.mark.parametrize(("kind", "outputs"), [("SAC", (0.5, 0)), ("TD3", (0.5,))])
def test_twin_critics_give_their_lower_value_of_the_greedy_action(kind, outputs):
    critics = [linear_critic(0, 4), linear_critic(2, 1)]
    agent = make(kind, Bandit(UNIT, UNIT), actor=constant_actor(*outputs), critics=critics)
    agent.reward_unit.largest.assign(0.25)
    agent.reward_unit.any_gain.assign(1)
    value = pytest.approx((2 * 0.462117 + 1) * 0.25)  # tanh(0.5)
    assert info_of(agent) == {"log_probability": 0, "value": value}
    assert agent.act_with_info([0.5], greedy=False)[2]["value"] == value


@pytest.mark.slow
def test_dreamers_value_is_its_critics():
    agent = make("Dreamer", SPEC)
    head = agent.critic.layers[-1]
    head.dense.bias.assign(100 * np.eye(64)[36])
    assert info_of(agent)["value"] == pytest.approx(np.expm1(-16 + 36 * 32 / 63), rel=1e-4)


def test_reward_parts_add_up_and_a_privileged_critic_gives_no_value():
    parts = spaces.Box(0, 1, (2,))
    seen = spaces.Dict(cue=UNIT, privileged=UNIT, reward_parts=parts)
    spec, shown = atk.EnvSpec.from_spaces(seen, TWO), seen.sample()
    assert "value" not in info_of(make("PPO", spec, privileged=True), None, shown)
    agent = make("PPO", spec, reward_parts=True)
    agent.policy.critic.layers[-1].set_weights([np.zeros((8, 2)), np.array([1.0, 2.0])])
    agent.reward_offset.value.assign(100)
    assert info_of(agent, None, shown)["value"] == 3


@pytest.mark.slow
def test_a_search_gives_its_visits_and_the_value_that_it_finds():
    game = atk.envs.make("tictactoe")
    state, observation = game.reset(1, np.zeros(2, np.int32))
    for move in (0, 3, 1, 4):
        state, observation, *_ = game.step(state, np.array([move]), np.zeros(2, np.int32))
    action, _, info = make("AlphaZero").with_search(40).act_with_info(observation)
    visits = 40 * info["probabilities"][0]
    assert (action[0], visits.argmax(), info["value"][0]) == (2, 2, 1)
    np.testing.assert_allclose(visits, visits.round(), atol=1e-4)
    assert (visits.round().sum(), visits[[0, 1, 3, 4]].sum()) == (40, 0)


def test_a_distiller_leaves_its_student_the_units():
    student = ppo_with_a_value_of_two()
    student.reward_scaler.mean_square.assign(25)
    assert info_of(atk.Distiller(student, make("PPO", SPEC)))["value"] == 10


@pytest.mark.slow
def test_a_critic_that_no_server_can_run_costs_an_export_only_its_value(tmp_path):
    class Compiled(keras.Layer):
        def call(self, inputs):
            return tf.function(tf.add, jit_compile=True)(*inputs)

    spec = atk.EnvSpec.from_spaces(UNIT, UNIT)
    agent = atk.TD3(spec, critics=[Compiled(), Compiled()], warmup_steps=0, replay_capacity=2000)
    export = exporters.load_policy(exporters.export_policy(agent.policy, tmp_path))
    assert info_of(export) == {"log_probability": 0}
