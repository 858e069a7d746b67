"""Whatever one client does, the trainer goes on with the others."""

import contextlib
import socket
import time

import numpy as np
import pytest

import agents_tk as atk
from agents_tk.external import server
from agents_tk_client import Client, wire
from agents_tk_client.links import REGIONS
from agents_tk_client.wire import Kind, Message
from tests import internals
from tests.helpers import small_agent
from tests.outsiders import wait_until
from tests.simulating import NEEDS_LINUX, SCHEMES, SIMPLE, Noise, desk_for, env_spec, free_address

MASKED = SIMPLE | {"action_mask": True}


@pytest.fixture(scope="module")
def agent():
    return small_agent(env_spec(MASKED))


def play(client, steps=4):
    return Noise(MASKED, 1).play(client, steps)


@pytest.fixture(params=SCHEMES)
def victim(request, agent):
    """A client that has sent half a rollout. Another then sends the rest, and none is lost."""
    with desk_for(agent, 8, request.param) as desk:
        bystander, client = desk.join(MASKED), desk.join(MASKED)
        assert desk.call(client.send, play(client) | {"reward": np.float32([1, 2, 3, 4])})
        yield client
        assert desk.call(bystander.send, play(bystander))
        assert (
            desk.rollouts[0].transitions.reward.numpy().ravel().tolist() == [1, 2, 3, 4] + [1] * 4
        )
        assert desk.collector.logs()["clients"] == 1


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("reward", np.float32([0, 0, np.nan, 0]), "In step 2, `reward` must be finite"),
        ("observation", np.full((4, 1), np.inf, "f"), "In step 0, `observation` must be finite"),
        ("observation", np.zeros((4, 2), "f"), "`observation` must be float32[4, 1]"),
        ("action", np.array([0, 1, 2, 0]), "In step 2, `action` must be int64[] in 0 to 1"),
        ("action_mask", np.zeros((4, 2), bool), "forbids the action that was taken in step 0"),
        ("policy_version", np.array(9), "9, which this client was never sent"),
        ("log_probs", np.zeros(4, "f"), "Did you mean `log_prob`?"),
    ],
)
def test_a_bad_batch(victim, name, value, message, caplog):
    result = victim.send(play(victim) | {name: value})
    assert (result.status, result.error) == ("unexpected", "batch")
    assert message in result.message
    assert "Client 2" in caplog.text


@pytest.mark.parametrize(
    ("prefix", "error"),
    [
        ((b"GET ", 1, 3, 0, 0, 0), "protocol"),
        ((b"ATKW", 2, 3, 0, 0, 0), "version"),
        ((b"ATKW", 1, 3, 1, 0, wire.LARGEST_DATA + 1), "too_large"),
        ((b"ATKW", 1, Kind.HELLO, 0, 0, 0), "malformed"),
    ],
)
def test_a_bad_prefix(victim, prefix, error):
    internals.link_of(victim).connection.sendall(wire.PREFIX.pack(*prefix))
    assert internals.link_of(victim).receive().text.startswith(f"{error}: ")


def test_a_client_that_dies_in_the_middle_of_a_message(victim, caplog):
    head = wire.head_of(Message(Kind.EPISODES, "", play(victim))).to_bytes()
    internals.link_of(victim).connection.sendall(head[:100])
    victim.close()
    wait_until(lambda: "disconnected: The other side has gone in the middle" in caplog.text)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
def test_silence_ends_a_connection_and_waiting_does_not(agent, scheme, caplog):
    with desk_for(agent, 8, scheme, timeout=1) as desk:
        silent = desk.join(MASKED)
        patient = Client(MASKED, desk.simulators.address, timeout=2)
        wait = desk.collector.wait
        desk.collector.wait = lambda length: time.sleep(3) or wait(length)
        assert desk.call(patient.connect)
        assert "is dropped. silent: " in caplog.text
        assert silent.send(play(silent)).status == "timeout"


def test_strangers_misfits_and_a_crowd_are_refused(agent, monkeypatch):
    monkeypatch.setattr(server, "MOST_CLIENTS", 1)
    with desk_for(agent, 8, token="sesame") as desk:

        def refusal(spec, token):
            wait_until(
                lambda: (
                    internals.connections_to(desk.simulators) == desk.collector.logs()["clients"]
                )
            )
            return Client(spec, desk.simulators.address, token=token).connect()

        assert [refusal(MASKED, token).error for token in (None, "Sesame")] == ["token"] * 2
        result = refusal(MASKED | {"action": {"choices": 3}}, "sesame")
        assert (result.error, "`action` is int64[] in 0 to 1" in result.message) == ("spec", True)
        wait_until(lambda: not internals.connections_to(desk.simulators))
        with desk.join(MASKED, token="sesame"):
            assert refusal(MASKED, "sesame").error == "full"


def test_only_loopback_is_open_without_a_token(monkeypatch):
    monkeypatch.delenv("AGENTS_TK_TOKEN", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It has listened."))
    for address, token, message in [
        ("tcp://0.0.0.0:0", None, "needs a token"),
        ("tcp://0.0.0.0:0", "short", "16 characters"),
        ("tcp://?token=a", None, "set AGENTS_TK_TOKEN"),
        ("tcp://?timeot=1", None, "Did you mean `timeout`"),
        ("tcp://?max_lag=-1", None, "`max_lag` must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            atk.Simulators(address, token=token)


@pytest.mark.parametrize(("kind", "dropped"), [("PPO", 4), ("DQN", 0)])
def test_stale_steps_are_dropped_and_counted_unless_there_is_replay(kind, dropped):
    with desk_for(small_agent(env_spec(MASKED), kind=kind), 4, max_lag=1) as desk:
        quick, slow, slower = (desk.join(MASKED) for _ in range(3))
        results = [desk.call(client.send, play(client)) for client in (quick, slow, slower)]
        assert [result.dropped_steps for result in results] == [0, 0, dropped]
        assert (desk.collector.logs()["stale_steps"], all(results)) == (dropped, True)
        assert slower.policy_version == len(desk.rollouts) == 3 - bool(dropped)


@NEEDS_LINUX
def test_regions_have_no_name_once_shared_and_leftovers_go(agent):
    name = (address := free_address("shm")).removeprefix("shm://")
    (leftover := REGIONS / f"agents-tk.{name}.0").touch()
    with atk.Simulators(address), contextlib.closing(socket.socket(socket.AF_UNIX)) as connection:
        assert not leftover.exists()
        with pytest.raises(OSError, match="Cannot listen at"):
            atk.Simulators(address)
        connection.connect(f"\0agents-tk.{name}")
        region = REGIONS / connection.recv(1000)[24:].decode()
        assert region.stat().st_mode & 0o777 == 0o600
        connection.close()
        wait_until(lambda: not region.exists())
    with desk_for(agent, 8, "shm") as desk, desk.join(MASKED):
        assert not list(REGIONS.glob(f"agents-tk.{desk.simulators.address[6:]}.*"))


def test_a_measurement_may_pass_its_bounds_and_a_category_may_not():
    spec = {
        "observation/count": {"dtype": "int64", "minimum": 0, "maximum": 5},
        "observation/room": {"choices": 3},
        "action": {"choices": 2},
    }
    with desk_for(small_agent(env_spec(spec)), 2) as desk:
        results = []
        for name, values in [("count", [-1, 9]), ("room", [0, 3])]:
            batch = Noise(spec, 1).play(client := desk.join(spec), 2)
            results.append(
                desk.call(client.send, batch | {f"observation/{name}": np.array(values)})
            )
    assert [result.error for result in results] == [None, "batch"]
    assert desk.rollouts[0].transitions.step.observation["count"].numpy().tolist() == [[-1], [9]]
