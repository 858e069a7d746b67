"""The format and the client, with no trainer."""

import contextlib
import io
import json
import random
import socket
import struct
import threading
import time
import tracemalloc

import numpy as np
import pytest

from agents_tk.external.batch import Batch
from agents_tk.external.hello import read_hello
from agents_tk_client import Client, wire
from agents_tk_client.addresses import parse_address
from agents_tk_client.links import Link
from agents_tk_client.spec import parse_spec
from agents_tk_client.wire import Kind, Message, WireError
from tests.helpers import python
from tests.simulating import SIMPLE, env_spec

MESSAGE = Message(Kind.EPISODES, "hi", {"a": np.uint8([[1, 2, 3]]), "b/c": np.array(-2, "<i8")})
BYTES = b"".join(
    [
        b"ATKW" + struct.pack("<HHIIQ", 1, 3, 2, 2, 72),
        b"a".ljust(64, b"\0") + struct.pack("<8I", 2, 2, 1, 3, 0, 0, 0, 0),
        b"b/c".ljust(64, b"\0") + struct.pack("<8I", 3, 0, 0, 0, 0, 0, 0, 0),
        b"hi",
        b"\1\2\3".ljust(64, b"\0") + b"\xfe" + b"\xff" * 7,
    ]
)
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    2**70,
    1e400,
    float("nan"),
    "",
    "a",
    [],
    {},
    [[1], 2],
    [9999] * 4,
]


def received(data, largest):
    left, right = socket.socketpair()
    with left, right:
        left.sendall(data)
        left.shutdown(socket.SHUT_WR)
        return Link(right, 5).receive(largest)


def test_the_bytes_are_those_of_the_manual():
    left, right = socket.socketpair()
    with left, right:
        Link(left, 5).send(MESSAGE)
        assert right.recv(1000) == BYTES
    kind, text, arrays = received(BYTES, 72)
    assert (kind, text, arrays["a"].tolist(), arrays["b/c"]) == (3, "hi", [[1, 2, 3]], -2)


def test_damaged_bytes_give_a_named_error_and_take_no_memory_past_the_limits():
    generator, names, largest = random.Random(0), set(), 2**16
    tracemalloc.start()
    try:
        for _ in range(5000):
            data = bytearray(BYTES)
            for _ in range(generator.randint(1, 4)):
                place = generator.choice([*range(24), *range(88, 104), generator.randrange(290)])
                new = generator.choice([b"", b"\0", b"\xff" * 4, b"\x0f", generator.randbytes(1)])
                data[place : place + max(len(new), 1)] = new
            try:
                received(data, largest)
                names.add("fine")
            except WireError as error:
                names.add(error.name)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert names == {"fine", "protocol", "version", "malformed", "too_large", "disconnected"}
    assert peak < 2 * (wire.LONGEST_TEXT + wire.MOST_ARRAYS * wire.ENTRY.size) + largest


def test_a_shape_whose_size_would_wrap_around_is_refused():
    table = wire.ENTRY.pack(b"a", 2, 4, *[2**16] * 4, 0, 0)
    with pytest.raises(WireError, match="malformed: The arrays take 18446744073709551616 bytes"):
        wire.read_head(io.BytesIO(wire.PREFIX.pack(b"ATKW", 1, 3, 1, 0, 0) + table).read)


def test_any_hello_is_read_or_named():
    generator, names = random.Random(0), set()
    for _ in range(3000):
        box = {"shape": [2], "dtype": generator.choice(["uint8", "int64", "float32"])}
        spec = {"observation/a": box | {"minimum": 0, "maximum": [1, 2]}, "action_mask": True}
        spec |= {"action/b": {"choices": [2, 3]}, "action/c": {"minimum": -1, "maximum": 1}}
        hello = {"token": "t", "spec": spec, "settings": {}, "policy_formats": ["onnx"]}
        table = generator.choice([hello, spec, *(x for x in spec.values() if x is not True)])
        table[generator.choice([*table, "shape"])] = generator.choice(ODD_VALUES)
        try:
            read_hello(Message(Kind.HELLO, json.dumps(hello)), "t")
            names.add("fine")
        except WireError as error:
            names.add(error.name)
    assert names == {"fine", "malformed", "token", "spec"}
    with pytest.raises(WireError, match="malformed"):
        read_hello(Message(Kind.HELLO, "[" * 10**6), "")


def test_any_batch_is_read_or_named():
    generator, spec, outcomes = np.random.default_rng(0), env_spec(SIMPLE), set()
    whole = {
        "policy_version": np.array(0),
        "observation": np.float32([[0], [1], [5]]),
        "action": np.array([0, 1, 0]),
        "reward": np.float32([1, 2, 4]),
        "episode/start": np.array([0, 2]),
        "episode/length": np.array([2, 1]),
        "episode/ending": np.array([1, 0]),
        "episode/instance": np.array([0, 0]),
        "final/observation": np.float32([[2], [6]]),
    }
    for _ in range(3000):
        arrays, name = dict(whole), generator.choice(list(whole))
        noise = np.frombuffer(generator.bytes(whole[name].nbytes), whole[name].dtype)
        options = [noise.reshape(whole[name].shape), noise[:1], np.array(noise[0]), whole[name] - 1]
        arrays[name] = [*options, whole["reward"], whole[name] > 0][generator.integers(6)]
        try:
            (batch := Batch(arrays, spec, [])).follow({})
            assert np.isfinite(batch.rows(0, 3)["next/observation"]).all()
            outcomes.add("fine")
        except WireError as error:
            outcomes.add(error.name)
    assert outcomes == {"fine", "batch"}

    (batch := Batch(whole, spec, [])).follow(unfinished := {0: (10.0, 5)})
    rows = {name: array.tolist() for name, array in batch.rows(1, 3).items()}
    assert (rows["next/observation"], rows["first"]) == ([[2], [6]], [False, True])
    assert (rows["terminated"], rows["truncated"]) == ([True, False], [False, True])
    assert (rows["totals"], unfinished) == ([[1, 13, 7], [0, 0, 0]], {0: (4, 1)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": {"choices": 0}}, "`choices` must hold whole numbers"),
        ({"action": {"choice": 2}}, "no keys but"),
        ({"action": {"dtype": "int64"}}, "unless there are `choices`"),
        ({"observation": {"minimum": 1, "maximum": 0}}, "at most `maximum`"),
        ({"observation": {"shape": [4096, 4096]}}, "4,194,304 elements"),
        ({"observation/a": {}}, "either `observation`, or"),
        ({"obs": {}}, "has the key 'obs'"),
        ({"action": {}, "action_mask": True}, "needs an action with `choices`"),
    ],
)
def test_a_bad_spec_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        parse_spec(SIMPLE | change)


def test_addresses():
    texts = "tcp://", " TCP://localhost:5/", "tcp://[::1]?a=b"
    assert [str(parse_address(text)) for text in texts] == [
        "tcp://127.0.0.1:11010",
        "tcp://localhost:5",
        "tcp://[::1]:11010",
    ]
    for text in ("127.0.0.1:5", "tcp://a:99999", "tcp://a:b", "shm://../a", "shm://", "udp://a:1"):
        with pytest.raises(ValueError, match="must be tcp://HOST:PORT or shm://NAME"):
            parse_address(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("behaviour", "status", "error"),
    [
        ("absent", "timeout", "silent"),
        ("frozen", "timeout", "silent"),
        ("dies", "unexpected", "disconnected"),
    ],
)
def test_a_dead_trainer_gives_an_error_within_the_timeout(behaviour, status, error):
    with socket.socket() as listener, contextlib.ExitStack() as stack:
        listener.bind(("127.0.0.1", 0))
        if behaviour != "absent":
            listener.listen()
        if behaviour == "dies":
            (thread := threading.Thread(target=lambda: listener.accept()[0].close())).start()
            stack.callback(thread.join)
        address, started = f"tcp://127.0.0.1:{listener.getsockname()[1]}", time.monotonic()
        result = (client := Client(SIMPLE, address, timeout=1)).connect()
    assert (bool(result), result.status, result.error) == (False, status, error)
    assert time.monotonic() - started < 10
    assert client.stop() == result


def test_the_client_imports_only_numpy():
    code = (
        "import sys; before = set(sys.modules); import agents_tk_client as client\n"
        f"client.Client({SIMPLE})\n"
        "new = {name.split('.')[0] for name in set(sys.modules) - before}\n"
        "print(*sorted(x for x in new - sys.stdlib_module_names if 'cython' not in x))"
    )
    assert python("-c", code).stdout == "agents_tk_client numpy\n"
