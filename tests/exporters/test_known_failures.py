"""Ways in which exported policies are known to fail elsewhere, each held off by a test.

Those that are not in this file are in the tests that the right column names.

    No default signature, or only odd keys          test_a_lone_input_and_output_need_no_name
    A float64 env, or a normaliser left behind      test_load_policy, on Cue
    One observation where a batch is needed         test_act_takes_lists_batches_and_embedded_masks
    TF-Agents' wrapper, batching or not             test_tf_agents_loads_updates_and_materializes
    Dicts of observations and of metadata           test_the_keys_of_every_signature
    A failure after the model's files are written   test_a_version_appears_only_when_whole_and...
    Sampling ops that LiteRT or ONNX lack           test_litert, test_the_greedy_graph_draws_nothing
    cuDNN ops from a GPU                            test_an_export_from_a_gpu_runs_without_one
    "Could not find variable"                       test_weights_that_a_session_cannot_find_are...
    Random layers                                   test_a_users_random_and_recurrent_layers...
    Renamed inputs                                  test_odd_keys_stay_in_the_signature_and...
    A loaded object that evaluators refuse          test_the_export_has_learned
    A draw where the best action is wanted          test_load_policy
    A dict of an image and a vector                 test_the_cpp_loader, on plain-ppo
    Memory that clients share                       test_interleaved_clients_keep_their_own_memory
    XLA, or a tensor with no batch dimension        test_the_signatures_are_what_tf_serving_needs
    A Python callback                               test_a_policy_that_would_serve_wrongly...
"""

import threading
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import exporters
from exporters.formats import versions
from exporters.runtime.graph_session import GraphSession, dtype_of, shape_of
from exporters.tf_agents.time_steps import TimeStep
from tests.forking import forked
from tests.helpers import assert_nests_close, small_agent
from tests.toy_policies import Multiplier

CONVERT = """
import sys
sys.modules.update(agents_tk=None, exporters=None, tensorflow_probability=None)
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

loaded = tf.saved_model.load(sys.argv[1])
content = tf.lite.TFLiteConverter.from_saved_model(sys.argv[1], ["serving_default"]).convert()
runner = Interpreter(model_content=content).get_signature_runner()
assert list(runner.get_input_details()) == ["observation"]
print(runner(observation=tf.ones((1, 3)).numpy())["action"].item())
"""


@pytest.fixture(scope="module")
def sac(tmp_path_factory):
    agent = small_agent("Pendulum-v1", kind="SAC")
    return agent, Path(agent.export(tmp_path_factory.mktemp("sac")))


@pytest.mark.slow
def test_memory_follows_the_live_policy_through_a_reset_and_cannot_be_left_out(tmp_path):
    agent = small_agent("CartPole-v1", recurrent="lstm")
    loaded, one = tf.saved_model.load(agent.export(tmp_path)), tf.ones(1)
    state, saved_state = None, loaded.get_initial_state(1)
    for time, shown in enumerate(np.random.default_rng(0).normal(size=(20, 1, 4))):
        action, state = agent.act(shown, state if time % 10 else None)
        step = TimeStep(tf.constant([min(time % 10, 1)]), one, one, tf.constant(shown, tf.float32))
        saved_action, saved_state, _ = loaded.action(step, saved_state)
        assert_nests_close((saved_action, dict(saved_state)), (action, state))
    with pytest.raises((TypeError, ValueError), match=r"policy_state|hidden"):
        loaded.action(step)


@pytest.mark.slow
def test_tensorflow_alone_loads_and_converts_a_policy_with_one_named_input(sac):
    answer = forked("-c", CONVERT, sac[1]).stdout.split()[-1]
    assert float(answer) == pytest.approx(sac[0].act(np.ones(3))[0][0], abs=1e-5)


def test_every_function_of_a_squashed_policy_runs_and_stays_in_bounds(sac):
    model = GraphSession(sac[1])
    for name, signature in model.signatures.items():
        inputs = {
            key: np.full([size or 50 for size in shape_of(tensor)], 99, dtype_of(tensor))
            for key, tensor in signature.inputs.items()
        }
        if signature.outputs:
            assert np.abs(model.call(name, inputs).get("action", 0)).max() <= 2
    loaded = tf.saved_model.load(str(sac[1]))
    step = TimeStep(tf.constant([0]), tf.ones(1), tf.ones(1), tf.ones((1, 3)))
    assert_nests_close(loaded.distribution(step).action.loc[0], sac[0].act(np.ones(3))[0])


def test_a_merged_batch_equals_separate_calls(sac):
    policy, rows = exporters.load_policy(sac[1]), np.random.default_rng(0).normal(size=(7, 3))
    assert_nests_close(policy.act(rows)[0], np.array([policy.act(row)[0] for row in rows]))


@pytest.mark.slow
def test_a_tight_poller_sees_each_version_whole(tmp_path):
    saver, first_seen, done = exporters.PolicySaver(Multiplier()), {}, threading.Event()

    def listing(folder):
        return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}

    def poll():
        while not (done.wait(0.0005) and len(first_seen) == len(versions.numbered(tmp_path))):
            for folder in set(versions.numbered(tmp_path).values()) - set(first_seen):
                first_seen[folder] = listing(folder)

    poller = threading.Thread(target=poll)
    poller.start()
    try:
        folders = [Path(saver.export(tmp_path)) for _ in range(3)]
    finally:
        done.set()
        poller.join()
    assert first_seen == {folder: listing(folder) for folder in folders}
