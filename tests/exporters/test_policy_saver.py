"""`PolicySaver` keeps the contract of TF-Agents' class of that name."""

import collections
import threading

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import exporters
from exporters import ArraySpec, AsyncPolicySaver, PolicySaver, PolicySpec
from exporters.runtime.graph_session import GraphSession, shape_of
from exporters.saving import verification
from tests.helpers import small_agent
from tests.toy_envs import Masked
from tests.toy_policies import Adder, Multiplier

TimeStep = collections.namedtuple("TimeStep", "step_type reward discount observation")
FIELDS = ["discount", "observation", "reward", "step_type"]


def time_step(observation, step_types=(1,)):
    ones = tf.ones(len(step_types))
    tensors = tf.nest.map_structure(tf.constant, observation)
    return TimeStep(tf.constant(step_types), ones, ones, tensors)


def saved(folder, policy, **arguments):
    PolicySaver(policy, **arguments).save(folder)
    return tf.saved_model.load(str(folder))


def keys(folder, signature):
    tensors = GraphSession(folder).signatures[signature]
    return sorted(tensors.inputs), sorted(tensors.outputs)


@pytest.fixture(scope="module")
def adder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adder")
    counters = {"train_step": tf.Variable(np.int64(5)), "metadata": {"level": tf.Variable(3)}}
    return folder, saved(folder, Adder(), **counters)


def test_the_keys_of_every_signature(adder):
    observation = ["observation/step", "observation/weight"]
    greedy = ["action_mask", *observation, "state/sum"], ["action", "state/sum"]
    step = ["discount", "observation/action_mask", *observation, "reward", "step_type"]
    assert {name: keys(adder[0], name) for name in GraphSession(adder[0]).signatures} == {
        "action": ([*(f"0/{key}" for key in step), "1/sum"], ["action", "state/sum"]),
        "describe": (["rows"], ["spec"]),
        "get_initial_state": (["batch_size"], ["sum"]),
        "get_metadata": ([], ["int32"]),
        "get_train_step": ([], ["int64"]),
        "sample": greedy,
        "sample_with_seed": (sorted([*greedy[0], "seed"]), greedy[1]),
        "serving_default": greedy,
    }


def test_the_loaded_object_acts_and_clears_the_state_of_first_steps(adder):
    loaded = adder[1]
    observation = {"step": np.int32([1, 1]), "weight": np.ones(2, np.float32)}
    step = time_step(observation | {"action_mask": np.ones((2, 3), bool)}, [0, 1])
    result = loaded.action(step, {"sum": tf.ones((2, 1))})
    assert (result._fields, result.info) == (("action", "state", "info"), ())
    assert (result.action.numpy().tolist(), result.state["sum"].numpy().tolist()) == (
        [1, 2],
        [[1], [2]],
    )
    assert loaded.distribution(step, result.state).action.loc.numpy().tolist() == [1, 2]
    assert loaded.get_initial_state(batch_size=3)["sum"].numpy().tolist() == [[0]] * 3
    assert (loaded.get_train_step(), loaded.train_step.numpy()) == (5, 5)
    assert (loaded.get_metadata()["level"], loaded.metadata["level"].numpy()) == (3, 3)
    assert [variable.numpy() for variable in loaded.model_variables] == [1]


def test_a_discrete_distribution_has_masked_logits(tmp_path):
    loaded = saved(tmp_path, small_agent(Masked).policy)
    step = time_step({"observation": np.float32([[0.5]]), "action_mask": np.array([[1, 0, 1]]) > 0})
    logits = loaded.distribution(step).action.logits.numpy()[0]
    assert np.isfinite(logits).all()
    assert (logits.argmin(), logits.argmax()) == (1, loaded.action(step).action[0])


def test_odd_keys_stay_in_the_signature_and_become_keywords_in_python(tmp_path):
    policy = Multiplier(change=lambda nest: nest["Arm-Angle"] + nest["speed"])
    policy.spec = PolicySpec(
        dict.fromkeys(["Arm-Angle", "speed"], ArraySpec((2,))), ArraySpec((2,))
    )
    loaded = saved(tmp_path, policy)
    assert keys(tmp_path, "serving_default")[0] == ["observation/Arm-Angle", "observation/speed"]
    assert "0/observation/Arm-Angle" in keys(tmp_path, "action")[0]
    ones = tf.ones((1, 2))
    outputs = loaded.signatures["serving_default"](
        observation_Arm_Angle=ones, observation_speed=ones
    )
    assert outputs["action"].numpy().tolist() == [[4, 4]]


@pytest.mark.slow
def test_a_compiler_can_use_names_a_fixed_batch_and_every_signature_in_litert(tmp_path):
    """As ml-compiler-opt does, whose C++ side finds the first subgraph's tensors by name."""
    agent = small_agent("CartPole-v1")
    saver = PolicySaver(agent.policy, batch_size=1, use_nest_path_signatures=False)
    saver.save(tmp_path)
    assert keys(tmp_path, "action") == (FIELDS, ["action"])
    assert keys(tmp_path, "get_initial_state") == ([], [])
    assert saver.policy_step_spec.action.name == "action"
    output = GraphSession(tmp_path).signatures["action"].outputs["action"]
    assert (output.name, shape_of(output)) == ("StatefulPartitionedCall:0", (1,))
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path))
    converter.allow_custom_ops = True
    interpreter = Interpreter(model_content=converter.convert())
    names = sorted(tensor["name"] for tensor in interpreter.get_input_details())
    assert names == [f"action_{field}:0" for field in FIELDS]
    observations = np.random.default_rng(0).normal(size=(7, 4))
    answers = [x.act(observations)[0].tolist() for x in (agent, exporters.load_policy(tmp_path))]
    assert answers[0] == answers[1]


def test_a_loaded_policy_takes_new_weights_and_saves_again(tmp_path):
    loaded = saved(tmp_path / "first", Multiplier())
    loaded.model_variables[0].assign(5)
    tf.saved_model.save(loaded, str(tmp_path / "second"), loaded.signatures)
    again = tf.saved_model.load(str(tmp_path / "second"))
    assert again.action(time_step(np.float32([[1, 2]]))).action.numpy().tolist() == [[5, 10]]


def test_an_input_function_replaces_the_time_step(tmp_path):
    def parse(text):
        numbers = tf.strings.to_number(tf.strings.split(text).to_tensor(shape=(None, 2)))
        ones = numbers[:, 0] * 0 + 1
        return TimeStep(tf.cast(ones, tf.int32), ones, ones, numbers), ()

    spec = tf.TensorSpec((), tf.string, "example")
    loaded = saved(tmp_path, Multiplier(), input_fn_and_spec=(parse, spec))
    assert loaded.action(tf.constant(["1 2"])).action.numpy().tolist() == [[2, 4]]
    assert keys(tmp_path, "action") == (["example"], ["action"])
    with pytest.raises(ValueError, match="`input_fn_and_spec` must return a batch of"):
        PolicySaver(Multiplier(), input_fn_and_spec=(lambda text: (text, ()), spec))


def test_registered_functions_are_attributes_and_not_signatures(tmp_path):
    saver, offset = PolicySaver(Multiplier()), tf.Variable(10.0)
    saver.register_function("shift", lambda x: x + offset, tf.TensorSpec((), tf.float32))
    saver.register_concrete_function(
        "read", tf.function(lambda: 2 * offset).get_concrete_function()
    )
    with pytest.raises(ValueError, match="already has an attribute 'action'"):
        saver.register_function("action", abs, tf.TensorSpec(()))
    saver.save(tmp_path)
    loaded = tf.saved_model.load(str(tmp_path))
    assert (loaded.shift([1.0]).numpy().tolist(), loaded.read()) == ([11], 20)
    assert set(loaded.signatures) == set(saver.signatures)


def test_each_save_has_the_weights_and_counters_of_its_moment(tmp_path):
    policy, step = Multiplier(), tf.Variable(np.int64(1))
    saver = PolicySaver(policy, train_step=step, metadata={"loss": tf.Variable(0.5)})
    saver.save(tmp_path / "policy")
    (tmp_path / "policy" / "notes.txt").write_text("mine")
    policy.factor.assign(3), step.assign(2)
    saver.save(tmp_path / "policy")
    saver.save_checkpoint(tmp_path / "checkpoint")
    assert exporters.load_policy(tmp_path / "policy").act([1, 2])[0].tolist() == [3, 6]
    assert (tmp_path / "policy" / "notes.txt").read_text() == "mine"
    assert (saver.get_train_step(), saver.get_metadata()) == (2, {"loss": 0.5})
    assert [path.name for path in (tmp_path / "checkpoint").iterdir()] == ["variables"]
    reader = tf.train.load_checkpoint(str(tmp_path / "checkpoint" / "variables" / "variables"))
    assert reader.get_tensor("model_variables/0/.ATTRIBUTES/VARIABLE_VALUE") == 3
    assert reader.get_tensor("train_step/.ATTRIBUTES/VARIABLE_VALUE") == 2
    assert PolicySaver(policy).get_train_step() == -1


def test_a_seed_repeats_the_draws_of_each_load(tmp_path):
    PolicySaver(Multiplier(), seed=3).save(tmp_path)
    policies = [exporters.load_policy(tmp_path) for _ in range(2)]
    draws = [[x.act([0, 0], greedy=False)[0].tolist() for _ in range(2)] for x in policies]
    assert draws[0] == draws[1]
    assert draws[0][0] != draws[0][1]


def test_a_background_save_has_the_weights_of_the_call(tmp_path, monkeypatch):
    policy, may_save, save = Multiplier(), threading.Event(), tf.saved_model.save
    monkeypatch.setattr(tf.saved_model, "save", lambda *given: may_save.wait(60) and save(*given))
    with AsyncPolicySaver(PolicySaver(policy)) as saver:
        saver.save(tmp_path / "first")
        assert not (tmp_path / "first").exists()
        policy.factor.assign(3)
        may_save.set()
        saver.save(tmp_path / "second", blocking=True)
        assert saver.get_train_step() == -1
    answers = [exporters.load_policy(tmp_path / x).act([1, 1])[0][0] for x in ("first", "second")]
    assert answers == [2, 3]
    with pytest.raises(ValueError, match="is closed"):
        saver.save(tmp_path / "third")


def test_a_background_failure_is_raised_by_the_next_call(tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "verify", lambda *_: 1 / 0)
    saver = AsyncPolicySaver(PolicySaver(Multiplier()))
    saver.save(tmp_path / "policy")
    with pytest.raises(ZeroDivisionError):
        saver.close()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"policy": object()}, TypeError, "must be an agent's `policy`"),
        ({"batch_size": 0}, ValueError, "`batch_size` must be None, or an int from 1"),
        ({"batch_size": 2.0}, ValueError, "Received: 2.0"),
        ({"seed": "a"}, ValueError, "`seed` must be None"),
        ({"train_step": 5}, ValueError, "`train_step` must be a TensorFlow or Keras variable"),
        ({"metadata": {1: None}}, TypeError, "string keys"),
        ({"metadata": {"a": 1}}, TypeError, r"`metadata\['a'\]` must be"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        PolicySaver(**{"policy": Multiplier()} | arguments)


def test_names_must_differ_if_they_are_the_keys():
    policy = Multiplier(change=lambda nest: nest["reward"])
    policy.spec = PolicySpec({"reward": ArraySpec((2,))}, ArraySpec((2,)))
    with pytest.raises(ValueError, match="2 have the name 'reward'"):
        PolicySaver(policy, use_nest_path_signatures=False)


def test_the_helpers_for_specs(adder):
    leaf = ArraySpec((2,), "int32", 0, 5, name="x")
    assert exporters.add_batch_dim(leaf, [None]) == tf.TensorSpec((None, 2), tf.int32, "x")
    renamed = exporters.rename_spec_with_nest_paths((TimeStep(leaf, (), (), {"a": [leaf]}), leaf))
    assert [x.name for x in tf.nest.flatten(renamed)] == ["0/step_type", "0/observation/a/0", "1"]
    assert not exporters.rename_spec_with_nest_paths(leaf).name

    assert (adder[0] / exporters.POLICY_SPECS_PBTXT).exists()
    specs = exporters.specs_from_collect_data_spec(exporters.read_policy_specs(adder[0]))
    assert (specs["action_spec"], specs["info_spec"]) == (Adder.spec.action, ())
    assert specs["policy_state_spec"] == Adder.spec.state
    assert specs["time_step_spec"].discount == ArraySpec((), "float32", 0, 1)
