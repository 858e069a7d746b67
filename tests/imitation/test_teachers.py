"""What a teacher answers, however it is given and wherever a run was cut."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import agents_tk as atk
import exporters
from agents_tk.checkpoints import contents
from agents_tk.core.tensors import split_axes
from agents_tk.imitation.distiller import MEMORIES_FILE
from agents_tk.imitation.teachers import make_teacher
from exporters.formats.specs import PolicySpec
from exporters.runtime.acting import Actor
from tests import internals
from tests.helpers import ROOT, same_weights, small_agent
from tests.simulating import disturb
from tests.toy_envs import TensorCounter

FIRST_FORMAT = ROOT / "tests/data/version-1"
LONG = TensorCounter(length=100)


def lesson_of(source, student, rows=4):
    (teacher := make_teacher("teacher", source, student.policy, False)).prepare(rows)
    return teacher.teach(split_axes(student.policy.example_step(rows), 1), (), tf.constant([0, 0]))


def test_an_unbounded_action_is_taught_as_it_is():
    action = spaces.Tuple([spaces.Discrete(2), spaces.Box(-np.inf, np.inf, (2,))])
    student = small_agent(TensorCounter(action_space=action))

    def run(inputs, greedy):
        rows = len(inputs["observation"])
        noise = np.resize([0.0] if greedy else [-0.5, 0.5], rows)[:, None]
        return {"action/0": np.ones(rows, int), "action/1": np.float32(np.add([10, -7], noise))}

    lesson = lesson_of(
        Actor(PolicySpec(student.spec.observation, student.spec.action), run), student
    )
    assert lesson.outputs[0, 1:].numpy().tolist() == [0, 10, -7]
    assert np.exp(lesson.log_std[0]) == pytest.approx([0.5, 0.5])


@pytest.mark.slow
def test_a_dreamers_export_is_refused_and_the_agent_is_not(tmp_path):
    dreamer = keras.saving.load_model(FIRST_FORMAT / "dreamer/agent.keras")
    student = small_agent(dreamer.spec)
    # This one has no record of what made it.
    exporters.PolicySaver(dreamer.policy).save(tmp_path / "policy")
    for path in (FIRST_FORMAT / "dreamer/policy", tmp_path / "policy"):
        with pytest.raises(ValueError, match=r"remembers its own actions.*Give it as an agent"):
            atk.Distiller(student, path)
    atk.Distiller(student, dreamer)


def test_an_export_that_remembers_only_observations_is_taken():
    policy = exporters.load_policy(FIRST_FORMAT / "vault/policy")
    assert policy.spec.state
    spec = atk.EnvSpec(policy.spec.observation, policy.spec.action, policy.spec.action_mask)
    atk.Distiller(small_agent(spec), policy)


@pytest.mark.slow
def test_an_exported_teachers_draws_follow_the_seed(tmp_path):
    teacher = exporters.load_policy(small_agent(LONG).export(tmp_path))

    def taught():
        made = atk.Distiller(small_agent(LONG, seed=1), teacher, rollout_length=4, update_epochs=1)
        made.fit(LONG, 16, num_envs=2, verbose=0)
        return made.get_weights()

    assert same_weights(taught(), taught())


@pytest.fixture(scope="module")
def distiller():
    disturb(teacher := small_agent(LONG, recurrent="lstm", recurrent_units=4), 0)

    def make():
        made = atk.Distiller(small_agent(LONG, seed=1), teacher, rollout_length=4, update_epochs=1)
        made.compile(jit_compile=False)
        return made

    return make


@pytest.mark.slow
def test_a_teachers_memory_goes_on_after_a_checkpoint(distiller, tmp_path):
    def go_on(one):
        one.fit(LONG, 8, num_envs=2, verbose=0)
        return internals.teachers_of(one)[0].memory()

    whole, resumed, from_older = (distiller() for _ in range(3))
    first = go_on(whole)
    contents.write(whole, tmp_path, {})
    contents.restore(resumed, tmp_path, goes_back=False)
    assert same_weights(go_on(whole), go_on(resumed))
    assert same_weights(whole.get_weights(), resumed.get_weights())
    # Where no memory was kept, the episodes start again with it.
    (tmp_path / MEMORIES_FILE).unlink()
    contents.restore(from_older, tmp_path, goes_back=False)
    assert same_weights(go_on(from_older), first)
