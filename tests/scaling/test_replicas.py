import keras
import numpy as np
import pytest

import agents_tk as atk
import exporters
from tests.forking import forked, started
from tests.helpers import Stub, all_weights, same_weights, small_agent
from tests.outsiders import PROGRAMS, free_port


@pytest.mark.slow
def test_two_replicas_update_as_one_does_on_the_joined_batch():
    assert forked(PROGRAMS / "replicas.py").stdout.count("agrees") == 3


def test_only_the_chief_writes_logs(tmp_path):
    agent = small_agent("CartPole-v1", kind=Stub)
    for is_chief, written in [(False, []), (True, ["board", "log.csv"])]:
        agent.replicas.is_chief = is_chief
        writers = [
            keras.callbacks.CSVLogger(tmp_path / "log.csv"),
            keras.callbacks.TensorBoard(tmp_path / "board"),
        ]
        agent.fit("CartPole-v1", 1, callbacks=writers, verbose=0)
        assert sorted(path.name for path in tmp_path.iterdir()) == written


@pytest.mark.slow
def test_two_processes_learn_alike_and_their_checkpoint_resumes_on_one(tmp_path):
    ports = free_port(), free_port()
    with (
        started(PROGRAMS / "replicas.py", 0, *ports, cwd=tmp_path) as chief,
        started(PROGRAMS / "replicas.py", 1, *ports, cwd=tmp_path) as other,
    ):
        chief.wait(), other.wait()
    first, second = (list(np.load(tmp_path / f"weights-{i}.npz").values()) for i in range(2))
    assert same_weights(first, second)
    assert [path.name for path in (*tmp_path.glob("*.keras"), *tmp_path.glob("policy/[0-9]*"))] == [
        "agent-0.keras",
        "1",
    ]
    policy = exporters.load_policy(tmp_path / "policy")
    # Random play gets 22, and a run this short anything from 200 to 500.
    assert atk.evaluate(policy, "CartPole-v1")["episode_return"] > 100

    agent = atk.CheckpointManager(tmp_path / "checkpoints").load_checkpoint()
    assert same_weights(all_weights(agent), first)
    agent.compile(jit_compile=False)
    assert agent.fit("CartPole-v1", 1, verbose=0).history["env_steps"] == [3 * 8192 + 2048]
