"""Every agent is trained, and then gives the same answers in every way of running a policy.

Cue and Vault join nesting, memory, masks or scaled actions, and observations near 1000.
"""

import functools
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from gymnasium import spaces
from onnxruntime import InferenceSession

import agents_tk as atk
import exporters
from agents_tk.envs.source import EnvSource
from exporters.runtime.acting import Actor
from exporters.runtime.graph_session import GraphSession
from exporters.tf_agents.time_steps import time_step_spec
from tests.contract.conftest import KINDS, Kit, assert_fit_for_a_gpu
from tests.helpers import assert_nests_close, small_agent
from tests.outsiders import SERVERS, cpp_call, serving, tf_agents
from tests.toy_envs import Bandit, Cue, Vault

# Without memory the best mean returns are 0.5 in Cue, and 0.5 + 0.625 in PPO's Vault.
LEAST_RETURNS = {kind: 0.85 for kind in KINDS if kind != "PPO"} | {"vault": 1.85}
CAMERA = spaces.Dict(image=spaces.Box(0, 255, (12, 12, 3), np.uint8), speed=spaces.Box(0, 9, (2,)))
PLAIN = {
    "plain-td3": ("TD3", "Pendulum-v1"),
    "plain-dqn": ("DQN", functools.partial(Bandit, CAMERA, spaces.Discrete(5), length=3)),
}
# Between them these have each class of policy, and each layer that a policy is made of.
NAMES = ["vault", "PQN", "SAC", *PLAIN]

pytestmark = pytest.mark.slow


class Case(NamedTuple):
    agent: Any
    env: Any
    folder: Path
    steps: list


def train(name):
    if name in PLAIN:
        kind, env = PLAIN[name]
        agent, steps = small_agent(env, kind=kind), 256
    elif name == "vault":
        env, steps = Vault, 20_000
        agent = atk.PPO(env, seed=0, recurrent="lstm", rollout_length=32, learning_rate=3e-3)
    else:
        kit = Kit(name)
        env, steps = functools.partial(Cue, kit.discrete), 5000
        options = {"sequence_length": 3, "burn_in": 2} if kit.replays else {}
        agent = kit.learner(env, xla=True, recurrent="gru", recurrent_units=16, **options)
    agent.fit(env, steps, num_envs=16 if name == "vault" else 4, verbose=0)
    return agent, env


@pytest.fixture(scope="module")
def case_named(tmp_path_factory):
    @functools.cache
    def make(name):
        agent, env = train(name)
        envs = EnvSource(env).batch(32)
        steps, state = [envs.reset(0)], None
        for _ in range(2):
            action, state = act(agent, steps[-1], state)
            steps.append(envs.step(action).following_step)
        return Case(agent, env, Path(agent.export(tmp_path_factory.mktemp(name))), steps)

    return make


@pytest.fixture(params=NAMES)
def case(request, case_named):
    return case_named(request.param)


def act(policy, step, state, greedy=True):
    mask = step.action_mask if policy.spec.action_mask else None
    return policy.act(step.observation, state, mask, greedy)


def play(policy, case):
    answers = [(None, None)]
    for step in case.steps:
        answers.append(act(policy, step, answers[-1][1]))
    return answers[1:]


def assert_same_answers(policy, case):
    assert_nests_close(play(policy, case), play(case.agent, case))


@pytest.mark.parametrize("name", LEAST_RETURNS)
def test_the_export_has_learned(case_named, name):
    agent, env, folder, _ = case_named(name)
    weights = agent.get_weights()
    assert_fit_for_a_gpu(agent)
    for policy in (agent, exporters.load_policy(folder)):
        assert atk.evaluate(policy, env, episodes=64)["episode_return"] > LEAST_RETURNS[name]
    np.testing.assert_equal(agent.get_weights(), weights)


@pytest.mark.parametrize("case", [*LEAST_RETURNS, *PLAIN], indirect=True)
def test_load_policy(case):
    policy = exporters.load_policy(case.folder)
    assert policy.spec == case.agent.policy.spec
    assert_same_answers(policy, case)
    # The toy envs refuse an action that is masked or out of bounds.
    atk.evaluate(policy, case.env, episodes=16, greedy=False, verbose=0)


def test_the_cpp_loader(case):
    def run(inputs, greedy):
        return cpp_call(case.folder, "serving_default", inputs)

    state = act(case.agent, case.steps[0], None)[1]
    answer = act(Actor(case.agent.policy.spec, run), case.steps[1], state)
    assert_nests_close(answer, act(case.agent, case.steps[1], state))


@pytest.fixture(scope="module", params=SERVERS)
def server(request, case_named, tmp_path_factory):
    """All cases are versions of one model, so that one server has them all."""
    base = tmp_path_factory.mktemp("base")
    for version, name in enumerate(NAMES, 1):
        shutil.copytree(case_named(name).folder, base / str(version))
    with serving(base, "--all-versions", kind=request.param) as running:
        for version in range(len(NAMES)):
            running.wait_for(version + 1)
        yield running


@pytest.mark.parametrize("protocol", ["rest", "grpc"])
@pytest.mark.parametrize("name", NAMES)
def test_a_server(server, case_named, name, protocol):
    url = f"{getattr(server, protocol)}/versions/{NAMES.index(name) + 1}"
    assert_same_answers(exporters.connect_policy(url), case_named(name))


def test_litert(case, tmp_path):
    file = exporters.convert_policy(case.folder, tmp_path, "litert")
    runner = Interpreter(file).get_signature_runner()
    assert_same_answers(Actor(case.agent.policy.spec, lambda inputs, _: runner(**inputs)), case)


def test_onnx(case, tmp_path):
    session = InferenceSession(exporters.convert_policy(case.folder, tmp_path, "onnx"))
    names = [output.name.replace("next_state", "state") for output in session.get_outputs()]

    def run(inputs, greedy):
        return dict(zip(names, session.run(None, inputs), strict=True))

    assert_same_answers(Actor(case.agent.policy.spec, run), case)


def test_the_signatures_are_what_tf_serving_needs(case):
    model = GraphSession(case.folder)
    greedy, sample = model.signatures["serving_default"], model.signatures["sample"]
    assert (set(greedy.inputs), set(greedy.outputs)) == (set(sample.inputs), set(sample.outputs))
    for signature in (greedy, sample, model.signatures["action"], model.signatures["describe"]):
        tensors = [*signature.inputs.values(), *signature.outputs.values()]
        assert {tensor.tensor_shape.dim[0].size for tensor in tensors} == {-1}
    functions = model.graph.library.function
    nodes = [*model.graph.node, *(node for function in functions for node in function.node_def)]
    assert not any(part.attr["_XlaMustCompile"].b for part in [*functions, *nodes])
    assert not any("PyFunc" in node.op or "Cudnn" in node.op for node in nodes)


def actions_of(policy, case):
    leaves = [tf.nest.flatten(action) for action, _ in play(policy, case)]
    return [np.array(column) for column in zip(*leaves, strict=True)]


def as_time_step_leaves(spec, step):
    observation = step.observation
    if spec.action_mask:
        observation = observation | {"action_mask": step.action_mask}
    tf.nest.assert_same_structure(observation, time_step_spec(spec).observation)
    return tf.nest.flatten(observation)


@pytest.fixture(scope="module")
def read_by_tf_agents(case_named, tmp_path_factory):
    """Returns each case's folder of answers, and the actions that its checkpoint should give."""
    results = {}
    for name in NAMES:
        case = case_named(name)
        agent, folder = case.agent, tmp_path_factory.mktemp(name)
        (folder / "policy").symlink_to(case.folder)
        rows = [as_time_step_leaves(agent.policy.spec, step) for step in case.steps]
        np.savez(folder / "steps.npz", *zip(*rows, strict=True))
        weights = agent.get_weights()
        for variable in agent.policy.trainable_variables:
            variable.assign(-variable)
        counters = {"env_steps": agent.env_steps}
        saver = exporters.PolicySaver(agent.policy, metadata=counters)
        saver.save_checkpoint(folder / "checkpoint_7")
        results[name] = folder, actions_of(agent, case)
        agent.set_weights(weights)
    tf_agents("tf_agents_reader.py", *(folder for folder, _ in results.values()))
    return results


@pytest.mark.parametrize("name", NAMES)
def test_tf_agents_loads_updates_and_materializes(case_named, read_by_tf_agents, name):
    case, (folder, updated) = case_named(name), read_by_tf_agents[name]
    found = {path.stem: list(np.load(path).values()) for path in folder.glob("*.npz")}
    expected = actions_of(case.agent, case)
    assert not np.array_equal(expected[0], updated[0])
    assert_nests_close(found["batched"], expected)
    assert_nests_close(found["single"], [column[:, 0] for column in expected])
    assert_nests_close(found["updated"], updated)
    assert_nests_close(found["restored"], expected)
    assert_nests_close(actions_of(exporters.load_policy(folder / "later"), case), updated)
    counters = case.agent.optimizer.iterations, case.agent.env_steps
    assert found["counters"] == [counter.numpy() for counter in counters]
