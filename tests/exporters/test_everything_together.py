"""Nesting, a mask, memory, a hybrid action and observations near 1000, from training to serving."""

from pathlib import Path

import numpy as np
import pytest
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import agents_tk as atk
import exporters
from agents_tk.envs.source import EnvSource
from exporters.specs import named_leaves
from tests.helpers import python
from tests.toy_envs import Vault


@pytest.fixture(scope="module", params=["gru", "lstm"])
def trained(request, tmp_path_factory):
    agent = atk.PPO(Vault, seed=0, recurrent=request.param, rollout_length=32, learning_rate=3e-3)
    agent.fit(Vault, 20_000, verbose=0)
    return agent, Path(agent.export(tmp_path_factory.mktemp("vault")))


def test_the_export_has_learned_both_heads(trained):
    # Without memory the best mean return is 0.5 + 0.625.
    assert (
        atk.evaluate(exporters.load_policy(trained[1]), Vault, episodes=64)["episode_return"] > 1.85
    )


def test_a_graph_session_without_this_project_gives_the_trainers_actions(trained, tmp_path):
    agent, folder = trained
    envs = EnvSource(Vault).batch(32)
    step, state, shown, expected = envs.reset(0), None, [], []
    for _ in range(4):
        action, state = agent.act(step.observation, state, step.action_mask)
        shown.append(
            dict(named_leaves(step.observation, "observation"), action_mask=step.action_mask)
        )
        expected.append(dict(named_leaves(action, "action") + named_leaves(state, "state")))
        step = envs.step(action).following_step
    np.savez(tmp_path / "steps.npz", **{key: [row[key] for row in shown] for key in shown[0]})

    client = Path(__file__).with_name("session_client.py")
    python("-I", client, folder, "steps.npz", "answers.npz", cwd=tmp_path)
    answers = np.load(tmp_path / "answers.npz")
    for key in expected[0]:
        np.testing.assert_allclose(answers[key], [row[key] for row in expected], atol=1e-5)
    assert set(answers["action/door"][-1]) == {0, 1}
    masks = np.array([row["action_mask"] for row in shown])
    assert np.take_along_axis(masks, answers["drawn/action/door"][..., None], axis=2).all()
    assert (answers["drawn/action/dial"] != answers["action/dial"]).any()


def test_the_signatures_are_what_tf_serving_needs(trained):
    agent, folder = trained
    (graph,) = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs
    states = {f"state/{name}" for name in agent.policy.spec.state}
    observations = {"observation/clock/0", "observation/clock/1", "observation/pressure"}
    for name in ("serving_default", "sample"):
        signature = graph.signature_def[name]
        assert set(signature.inputs) == observations | states | {"action_mask"}
        assert set(signature.outputs) == states | {"action/dial", "action/door"}
        tensors = [*signature.inputs.values(), *signature.outputs.values()]
        assert {tensor.tensor_shape.dim[0].size for tensor in tensors} == {-1}
    functions = graph.graph_def.library.function
    nodes = [*graph.graph_def.node, *(node for function in functions for node in function.node_def)]
    assert agent.jit_compile
    assert not any(part.attr["_XlaMustCompile"].b for part in [*functions, *nodes])
    assert not any("PyFunc" in node.op or "Cudnn" in node.op for node in nodes)
    assert not any("critic" in node.name for node in nodes)
