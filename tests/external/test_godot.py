"""The Godot env, against the real engine and against scripted games."""

import contextlib
import json
import math
import os
import shutil
import socket
import subprocess
import threading

import keras
import numpy as np
import onnxruntime
import pytest

import agents_tk as atk
import exporters
from agents_tk.envs.adapters.godot_link import LARGEST_MESSAGE
from tests.forking import forked
from tests.helpers import ROOT, Stub, small_agent
from tests.outsiders import free_port, wait_until
from tests.simulating import disturb

SPACES = {
    "observation_space": {
        "obs": {"space": "box", "size": [2]},
        "camera_2d": {"space": "box", "size": [3, 1, 2]},
        "room": {"space": "discrete", "size": 3},
    },
    "action_space": {
        "turn": {"action_type": "continuous", "size": 1},
        "jump": {"action_type": "discrete", "size": 3},
    },
}
INFO = {"type": "env_info", "n_agents": 2, **{key: [x, x] for key, x in SPACES.items()}}
SEEN = [{"obs": [0.5, -1], "camera_2d": "ff00000000ff", "room": 2, "arm/angle": [0]}] * 2
STEP = {"type": "step", "obs": SEEN, "reward": [1, 0.5], "done": [False, True]}


@contextlib.contextmanager
def scripted(info=INFO, step=STEP, options=""):
    """Yields the env, and the requests so far. Bytes are sent as they are, and None hangs up."""
    port, requests = free_port(), []
    answers = {"env_info": info, "reset": {"type": "reset", "obs": SEEN}, "action": step}

    def play():
        with socket.socket() as game:
            wait_until(lambda: not game.connect_ex(("127.0.0.1", port)))
            with game.makefile("rb") as stream, contextlib.suppress(ConnectionError):
                while size := stream.read(4):
                    requests.append(json.loads(stream.read(int.from_bytes(size, "little"))))
                    if (answer := answers.get(requests[-1]["type"], b"")) is None:
                        return
                    if isinstance(answer, dict):
                        text = json.dumps(answer).replace("NaN", "nan").encode()
                        answer = len(text).to_bytes(4, "little") + text
                    game.sendall(answer)

    (thread := threading.Thread(target=play, daemon=True)).start()
    try:
        with atk.envs.Godot(f"godot://127.0.0.1:{port}{options}") as env:
            yield env, requests
    finally:
        thread.join(60)


@pytest.mark.parametrize("info", [INFO, INFO | SPACES], ids=["new plugin", "old plugin"])
def test_the_conversation(info):
    with scripted(info) as (env, requests):
        observation, _ = env.reset()
        _, reward, terminated, truncated, _ = env.step(
            (np.float32([[0.5], [-1]]), np.array([2, 0]))
        )
    assert observation["camera_2d"][0].tolist() == [[[255, 0, 0], [0, 0, 255]]]
    assert [x.tolist() for x in (reward, terminated, truncated)] == [[1, 0.5], [0, 1], [0, 0]]
    assert requests == [
        {"type": "handshake", "major_version": "0", "minor_version": "7"},
        {"type": "env_info"},
        {"type": "reset"},
        {"type": "action", "action": [{"turn": [0.5], "jump": 2}, {"turn": [-1], "jump": 0}]},
        {"type": "close"},
    ]


@pytest.mark.parametrize(
    ("info", "is_cut", "final"),
    [
        ({}, False, [0, 0]),
        ({"TimeLimit.truncated": True}, True, [0.5, -1]),
        (
            {"TimeLimit.truncated": True, "terminal_observation": SEEN[0] | {"obs": [1, 1]}},
            True,
            [1, 1],
        ),
    ],
)
def test_a_game_can_mark_its_time_limit(info, is_cut, final):
    step = STEP | {"obs": [SEEN[0] | {"obs": [0, 0]}] * 2, "info": [info] * 2}
    with scripted(step=step) as (env, _):
        env.reset()
        observation, _, terminated, truncated, more = env.step(env.action_space.sample())
    assert (terminated.tolist(), truncated.tolist()) == ([False, not is_cut], [False, is_cut])
    assert (observation["obs"][1].tolist(), more["final_obs"][1]["obs"].tolist()) == ([0, 0], final)


@pytest.mark.slow
def test_progress_is_saved_when_a_game_sends_a_nan(tmp_path):
    step = dict(STEP)
    spoil = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: step.update(reward=[0, math.nan])
    )
    with scripted(step=step) as (env, _):
        (agent := small_agent(env, kind=Stub, rollout_length=2)).compile(
            jit_compile=False, steps_per_execution=1
        )
        with pytest.raises(ValueError, match="holds a NaN"):
            agent.fit(env, 40, epochs=1, callbacks=[spoil, atk.callbacks.Checkpoint(tmp_path)])
    assert atk.CheckpointManager(tmp_path).load_checkpoint().env_steps.numpy() == 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"step": None}, ConnectionError, "has quit"),
        ({"step": b"\x09\0\0\0{", "options": "?timeout=2"}, TimeoutError, "silent for 2 s"),
        ({"step": (LARGEST_MESSAGE + 1).to_bytes(4, "little")}, ValueError, "the limit is"),
        ({"step": STEP | {"reward": [0, math.nan]}}, ValueError, "holds a NaN"),
        ({"step": STEP | {"done": [True]}}, ValueError, "for each of its 2 agents"),
        ({"step": STEP | {"obs": [SEEN[0] | {"obs": [1]}] * 2}}, ValueError, "'obs' does not fit"),
        ({"step": STEP | {"obs": [{}, {}]}}, ValueError, "has another form"),
        ({"info": INFO | {"agent_policy_names": ["a", "b"]}}, ValueError, "Give them one"),
        ({"info": INFO | {"action_space": [{}, {"a": 1}]}}, ValueError, "differ in their"),
    ],
)
def test_a_games_faults_are_named(change, error, message):
    with pytest.raises(error, match=message), scripted(**change) as (env, _):
        env.step(env.action_space.sample())


def test_other_hosts_need_consent_and_an_absent_game_is_named(monkeypatch):
    with pytest.raises(TimeoutError, match="No game has connected"):
        atk.PPO("godot://127.0.0.1:0?timeout=0.01")
    monkeypatch.setattr(socket, "create_server", lambda place, **_: pytest.fail(f"At {place[0]}"))
    with pytest.raises(ValueError, match="allow_remote=true"):
        atk.PPO("godot://0.0.0.0")
    with pytest.raises(pytest.fail.Exception, match=r"At 0\.0\.0\.0"):
        atk.PPO("godot://0.0.0.0?allow_remote=true")


@pytest.mark.slow
def test_a_camera_policy_is_not_exported_for_the_plugin(tmp_path):
    with scripted() as (env, _):
        version = small_agent(env).export(tmp_path / "policy")
    with pytest.raises(ValueError, match=r"cannot feed the camera 'camera_2d'.*hex text"):
        exporters.convert_policy(version, tmp_path, "godot")
    assert not list(tmp_path.glob("*.onnx"))


@pytest.mark.slow
def test_the_plugins_onnx_layout(tmp_path):
    sensors = {key: x for key, x in SPACES["observation_space"].items() if "2d" not in key}
    sensors["arm/angle"] = {"space": "box", "size": [1]}
    with scripted(INFO | {"observation_space": [sensors] * 2}) as (env, _):
        disturb(agent := small_agent(env), 0)
        env.observation_space.seed(0)
        observation = env.observation_space.sample()
    file = exporters.convert_policy(agent.export(tmp_path / "policy"), tmp_path, "godot")
    session = onnxruntime.InferenceSession(file)
    inputs = {key: x.reshape(2, -1).astype(np.float32) for key, x in observation.items()}
    output, state = session.run(
        ["output", "state_outs"], inputs | {"state_ins": np.float32([0, 0])}
    )
    turn, jump = agent.act(observation)[0]
    np.testing.assert_allclose(output[:, :1], turn, atol=1e-5)
    assert (output[:, 2:].argmax(1).tolist(), state.shape) == (jump.tolist(), (2,))
    assert {x.name: x.shape for x in session.get_outputs()}["output"] == ["batch", 1 + 1 + 3]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("godot3-server"), reason="Debian's godot3-server is absent")
def test_a_real_game_learns(tmp_path):
    def with_game(seed, *arguments):
        flags = "-s", "fetch.gd", f"--port={port}", f"--env_seed={seed}"
        command = ["godot3-server", "--path", ROOT / "examples/godot", *flags]
        with subprocess.Popen(command, env=os.environ | {"HOME": str(tmp_path)}) as game:
            try:
                output = forked("-m", "agents_tk", *arguments, cwd=tmp_path).stdout
                assert game.wait(60) == 0
            finally:
                game.kill()
        return output

    address = f"godot://127.0.0.1:{(port := free_port())}"
    output = with_game(0, "train", address, "--steps", 120_000, "--seed", 0, "--out", "run")
    assert float(output.partition("return ")[2].split()[0]) < 0.3
    assert json.loads(with_game(1, "evaluate", "run", "--json"))["episode_return"] > 1
