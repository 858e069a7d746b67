"""The signatures with info: in files, on servers, and for policies that users write."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import agents_tk as atk
import exporters
from agents_tk.algorithms import QPolicy
from exporters.runtime.graph_session import GraphSession
from exporters.runtime.inspection import describe
from tests.every_agent import make
from tests.helpers import DATA, assert_nests_close
from tests.outsiders import serving, wait_until
from tests.toy_envs import Vault
from tests.toy_policies import Multiplier


class Coin:
    """Takes action 1 with the chance that it is shown."""

    spec = exporters.PolicySpec(exporters.ArraySpec(()), exporters.ArraySpec((), "int32", 0, 1))

    def __init__(self, change=lambda info: info):
        self.change = change

    def serve(self, observation, state, action_mask, seed):
        luck = 0.5 if seed is None else tf.random.stateless_uniform(tf.shape(observation), seed)
        is_one = luck < observation
        chance = tf.math.log(tf.where(is_one, observation, 1 - observation))
        info = {"log_probability": chance, "doubled": 2 * observation}
        return tf.cast(is_one, tf.int32), state, self.change(info)


class Unvalued:
    """Acts as another policy does, with other info."""

    def __init__(self, policy):
        self.spec, self.policy = policy.spec, policy

    def serve(self, observation, state, action_mask, seed):
        zeros = tf.zeros(tf.shape(action_mask)[:1])
        action, state = self.policy.serve(observation, state, action_mask, None)
        return action, state, {"log_probability": zeros, "mood": zeros}


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    agent = make("PPO", Vault, recurrent="gru", recurrent_units=4)
    return agent, Path(agent.export(tmp_path_factory.mktemp("vault")))


@pytest.mark.slow
def test_an_agent_its_export_and_a_server_agree(vault, tmp_path):
    agent, folder = vault
    observation, extras = Vault().reset(seed=0)
    inputs = observation, agent.act(observation, None, mask := extras["action_mask"])[1], mask
    expected = agent.act_with_info(*inputs)
    assert_nests_close(expected[:2], agent.act(*inputs), 0)
    shapes = {"log_probability": (), "probabilities": (4,), "value": ()}
    assert {name: x.shape for name, x in expected[2].items()} == shapes
    with serving(base := shutil.copytree(folder.parent, tmp_path / "base")) as server:
        remote = list(map(exporters.connect_policy, (server.rest, server.grpc)))
        for policy in (exporters.load_policy(folder), *remote):
            answer = policy.act_with_info(*inputs)
            drawn = policy.act_with_info(*inputs, greedy=False)[2]
            if policy in remote:
                agent.act(observation, answer[1], mask)  # It can take over from a client.
                assert [x.pop("version") for x in (*answer[1:], drawn)] == [1] * 3
            assert_nests_close(answer, expected)
            assert drawn["log_probability"] < 0
            assert_nests_close(drawn | {"log_probability": np.float32(0)}, expected[2])
        # A later version may have other info, and its clients stay connected.
        exporters.export_policy(Unvalued(agent.policy), base)
        for policy in remote:
            wait_until(lambda x=policy: x.act(observation, None, mask) and x.version == 2)
            assert list(policy.act_with_info(*inputs)[2]) == ["log_probability", "mood", "version"]


@pytest.mark.slow
def test_only_the_new_signatures_have_the_info_and_inspect_lists_them(vault):
    signatures, text = GraphSession(vault[1]).signatures, describe(vault[1])
    plain = {"action/dial", "action/door", "state/hidden"}
    for name in ("serving_default", "sample", "sample_with_seed"):
        assert set(signatures[name].outputs) == plain
    for name in ("greedy_with_info", "sample_with_info"):
        assert set(signatures[name].outputs) - plain == {
            "log_probability",
            "probabilities",
            "value",
        }
        assert set(signatures[name].inputs) == set(signatures["sample"].inputs)
        assert {x.tensor_shape.dim[0].size for x in signatures[name].outputs.values()} == {-1}
        assert "out log_probability" in text.partition(f"Signature {name}")[2].split("\n\n")[0]


@pytest.mark.parametrize("greedy", [True, False])
def test_bad_rows_are_refused_as_by_act(greedy):
    agent = make("DQN")
    with pytest.raises(ValueError, match="observation"):
        agent.act_with_info([0, 0, np.nan, 0], greedy=greedy)
    (weight := agent.policy.trainable_weights[-1]).assign(weight * np.nan)
    with pytest.raises(FloatingPointError, match="gives NaN"):
        agent.act_with_info(np.zeros(4), greedy=greedy)


def test_an_export_of_an_earlier_release_says_to_export_again():
    policy = exporters.load_policy(DATA / "version-2" / "wrapped" / "policy")
    with pytest.raises(ValueError, match="export the policy again"):
        policy.act_with_info(np.zeros(policy.spec.observation.shape))


def test_a_policy_written_by_hand_gives_its_own_info_in_any_batch_size(tmp_path):
    policy = exporters.load_policy(exporters.PolicySaver(Coin(), batch_size=2).export(tmp_path))
    action, _, info = policy.act_with_info([0.25, 0.75, 0.25], greedy=False)
    expected = np.where(action, [0.25, 0.75, 0.25], [0.75, 0.25, 0.75])
    np.testing.assert_allclose(np.exp(info["log_probability"]), expected, 1e-6)
    assert policy.act_with_info(0.75) == (1, (), {"doubled": 1.5, "log_probability": 0})


def test_one_that_gives_none_is_told_how_to(tmp_path):
    policy = exporters.load_policy(exporters.export_policy(Multiplier(), tmp_path))
    with pytest.raises(ValueError, match="third value of `serve`"):
        policy.act_with_info([1, 2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda info: {}, 'must have "log_probability"'),
        (lambda info: [info], "may return one dict"),
        (lambda info: info | {"action": info["doubled"]}, "Received: 'action'"),
        (lambda info: info | {"total": tf.constant(1.0)}, "leads with the batch"),
        (lambda info: info | {"value": info["doubled"] * np.nan}, "`value` is never finite"),
        (
            lambda info: info | {"value": tf.random.normal(tf.shape(info["doubled"]))},
            "`greedy_with_info` gives `value`",
        ),
    ],
)
def test_unfit_info_is_not_exported(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        exporters.export_policy(Coin(change), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_subclass_that_chooses_otherwise_claims_no_chances(tmp_path):
    class Timid(QPolicy):
        def choose(self, features, action_mask, noise):
            return super().choose(features, action_mask, None)

    class Honest(Timid):
        def explain(self, workings, wrappers=None):
            return {"log_probability": tf.zeros(tf.shape(workings["action"]))}

    def agent_with(policy):
        members = {"make_policy": lambda self: policy(self.spec, self.settings, self.layer_maker)}
        return type("Mine", (atk.PQN,), members)("CartPole-v1")

    agent = agent_with(Timid)
    for policy in (agent, exporters.load_policy(agent.export(tmp_path))):
        with pytest.raises(ValueError, match="must override `explain`"):
            policy.act_with_info(np.zeros(4), greedy=False)
    assert agent_with(Honest).act_with_info(np.zeros(4), greedy=False)[2] == {"log_probability": 0}


@pytest.mark.slow
def test_only_the_signatures_with_info_read_the_critics():
    agent = make("SAC")
    saver, critics = (
        exporters.PolicySaver(agent.policy),
        {id(x.value) for x in agent.critics.weights},
    )
    reading = [name for name, x in saver.signatures.items() if critics & set(map(id, x.variables))]
    assert reading == ["greedy_with_info", "sample_with_info"]
