import math

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import agents_tk as atk
from agents_tk.maths.distributions import Categorical, Normal
from tests.helpers import features_of, same_weights, small_agent
from tests.toy_envs import UNIT, Bandit, TensorCounter, Vault

THREE = TensorCounter(action_space=spaces.Discrete(3))


def fixed(outputs, env=THREE, kind="PPO", **settings):
    """An agent whose answer is the same everywhere."""
    agent = small_agent(env, kind=kind, hidden_units=(), **settings)
    network = agent.policy.network if kind == "DQN" else agent.policy.actor
    network.set_weights([np.zeros((1, len(outputs))), np.array(outputs)])
    return agent


def distil(student, teachers, env=THREE, steps=2048, xla=False, **settings):
    settings = {"rollout_length": 16, "update_epochs": 30, "learning_rate": 0.02} | settings
    (distiller := atk.Distiller(student, teachers, **settings)).compile(jit_compile=xla)
    return distiller.fit(env, steps, verbose=0).history


def chances(agent):
    return tf.nn.softmax(agent.policy.scores(features_of(agent, [1])))[0].numpy()


def test_divergences_by_hand(run):
    def categorical(left, right, legal):
        return Categorical(left, legal).divergence(Categorical(right, legal))

    left, right = np.log(np.float32([[[[0.9, 0.1, 5]]], [[[0.5, 0.5, 1]]]]))
    expected = 0.9 * math.log(1.8) + 0.1 * math.log(0.2)
    assert run(categorical, left, right, [[[True, True, False]]]) == pytest.approx(expected)
    rows = np.float32([1, 0, 3, math.log(2)]).reshape(4, 1, 1)
    found = run(lambda *x: Normal(*x[:2]).divergence(Normal(*x[2:])), *rows)
    assert found == pytest.approx(math.log(2) + (1 + 2**2) / 8 - 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("PPO", {"hard_share": 0.5}, [0.05, 0.15, 0.8]),
        ("DQN", {"temperature": 0.5}, np.array([1, 9, 36]) / 46),
    ],
)
def test_temperature_and_hard_targets_give_the_known_optimum(kind, settings, expected):
    teacher, student = fixed(np.log([0.1, 0.3, 0.6]), kind=kind), small_agent(THREE)
    before = teacher.get_weights()
    assert distil(student, teacher, **settings)["accuracy"][-1] == 1
    assert chances(student) == pytest.approx(expected, abs=0.02)
    assert same_weights(before, teacher.get_weights())


@pytest.mark.slow
def test_a_live_teacher_and_an_exported_one_are_averaged(tmp_path):
    teachers = [fixed(np.log([0.8, 0.1, 0.1])), fixed(np.log([0.2, 0.1, 0.7])).export(tmp_path)]
    distil(student := small_agent(THREE), teachers, xla="auto")
    assert chances(student) == pytest.approx([0.5, 0.1, 0.4], abs=0.04)


@pytest.mark.slow
def test_a_gaussian_and_its_values_are_taught_in_the_envs_units():
    env = TensorCounter(action_space=spaces.Box(2, 6, (1,)))
    teacher, student = fixed([0.5], env, initial_log_std=-1), small_agent(env)
    teacher.policy.critic.set_weights([np.zeros((1, 1)), np.array([0.5])])
    teacher.reward_scaler.mean_square.assign(16)
    distil(student, teacher, env, xla=True, value_coefficient=1.0, temperature=math.exp(-1))
    assert student.act([1])[0] == pytest.approx([5], abs=0.05)
    assert student.policy.log_std.numpy() == pytest.approx([-1.5], abs=0.05)
    value = student.raw_values(features_of(student, [1]), ())
    assert value.numpy() == pytest.approx([2], abs=0.1)
    assert student.value_unit().numpy() == pytest.approx(4)


@pytest.mark.slow
def test_a_replay_agent_can_be_the_student():
    env = TensorCounter(action_space=UNIT)
    distil(student := small_agent(env, kind="SAC"), fixed([-0.5], env, initial_log_std=-2), env)
    assert student.act([1])[0] == pytest.approx([-0.5], abs=0.05)


@pytest.mark.slow
def test_a_teachers_memory_lasts_across_rollouts(vault_expert):
    def student():
        return small_agent(Vault, recurrent="gru", recurrent_units=8)

    # First from a policy that shows only actions, and then from the live agent that this gives.
    teacher, settings = vault_expert, {"rollout_length": 6, "update_epochs": 10}
    for learner in (student(), student()):
        history = distil(learner, teacher, Vault, 2400, **settings)
        assert history["accuracy"][-1] > 0.99
        assert learner.evaluate(Vault)["episode_return"] > 1.85
        teacher = learner


def test_what_cannot_be_distilled_is_refused(vault_expert, tmp_path):
    student, teacher = small_agent(THREE), fixed([0, 0, 0], kind="DQN")
    for arguments, settings, error, message in [
        ([student, []], {}, ValueError, "at least one"),
        ([student, [teacher, 3]], {}, TypeError, r"`teachers\[1\]` must be an agent"),
        ([student, vault_expert], {}, ValueError, "cannot act where the student does"),
        ([vault_expert, teacher], {}, TypeError, "`student` must be an agent"),
        ([student, teacher], {"value_coefficient": 1}, ValueError, "must be a live PPO"),
        ([student, teacher], {"temprature": 1}, TypeError, "Did you mean `temperature`"),
    ]:
        with pytest.raises(error, match=message):
            atk.Distiller(*arguments, **settings)
    distiller = atk.Distiller(student, [teacher, teacher], specialists=True)
    with pytest.raises(ValueError, match="each of 2 specialists needs an env"):
        distiller.fit(Bandit(THREE.observation_space, THREE.action_space), 1)
    with pytest.raises(NotImplementedError, match="Save the student"):
        distiller.save(tmp_path / "distiller.keras")


def test_a_distillers_checkpoint_marks_the_student_as_a_clone(tmp_path):
    def make():
        return atk.Distiller(small_agent("CartPole-v1"), teacher, rollout_length=2)

    teacher = small_agent("CartPole-v1")
    (distiller := make()).compile(jit_compile=False)
    distiller.fit("CartPole-v1", 1, callbacks=[atk.callbacks.Checkpoint(tmp_path)], verbose=0)
    atk.CheckpointManager(tmp_path).load_checkpoint(resumed := make())
    assert resumed.policy.anchor.start is None
