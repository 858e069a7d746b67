"""Which server `serve` starts, and how. A mock on PATH stands for TF Serving."""

import json
import os
import signal
import socket
import sys

import pytest
import urllib3

import exporters
from exporters.serving import launch, tf_serving
from tests.forking import forked
from tests.outsiders import free_port
from tests.toy_policies import Multiplier

# As TF Serving does, it loads, opens gRPC, and then opens REST. It keeps to loopback.
MOCK = """\
import concurrent.futures, http.server, json, os, pathlib, sys, time
import grpc

flags = dict(argument.split("=", 1) for argument in sys.argv[1:])
note = flags | {"cards": os.environ.get("CUDA_VISIBLE_DEVICES"), "pid": os.getpid()}
pathlib.Path(sys.argv[0]).with_name("started.json").write_text(json.dumps(note))
if (fault := os.environ.get("FAULT", "")).isdigit():
    sys.exit(int(fault))

def status(request, context):
    context.abort(grpc.StatusCode.NOT_FOUND, "Could not find any versions")

class Rest(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"<html>" if fault == "stranger" else b'{"model_version_status": []}')

methods = {"GetModelStatus": grpc.unary_unary_rpc_method_handler(status)}
service = grpc.method_handlers_generic_handler("tensorflow.serving.ModelService", methods)
server = grpc.server(concurrent.futures.ThreadPoolExecutor(1), [service])
server.add_insecure_port(f"127.0.0.1:{flags['--port']}")
server.start()
time.sleep(60 if fault == "no REST" else 0.5)
http.server.HTTPServer(("127.0.0.1", int(flags["--rest_api_port"])), Rest).serve_forever()
"""


@pytest.fixture
def started(tmp_path, monkeypatch):
    """Puts the mock on PATH, and returns the file in which it notes how it was started."""
    program = tmp_path / tf_serving.PROGRAM
    program.write_text(f"#!{sys.executable}\n{MOCK}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path / "started.json"


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Serves until the URLs would be printed, and returns them. The embedded server is a stub."""
    announced = []

    def announce(name, rest_address, grpc_address):
        host, port = grpc_address.split(":")
        socket.create_connection((host, int(port)), 5).close()
        urllib3.request("GET", f"http://{rest_address}/v1/models/{name}", retries=False)
        announced.extend([rest_address, grpc_address])
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(launch, "_announce", announce)
    monkeypatch.setattr(launch.embedded, "run", lambda _, host, *rest: announced.append(host))

    def serve(**changes):
        plan = {"name": "toy", "host": "0.0.0.0", "rest_port": 0, "grpc_port": 0, "labels": {}}
        plan |= {"all_versions": False, "embedded": False, "device": "auto"}
        launch.serve(launch.Plan(tmp_path, **plan | changes))
        return announced

    return serve


def test_by_default_the_command_keeps_to_loopback_and_says_why(started, tmp_path):
    exporters.export_policy(Multiplier(), tmp_path / "toy")
    code = f"""
import os, runpy, sys
from exporters.serving import embedded
os.environ["PATH"] = {str(tmp_path)!r}
embedded.run = lambda models, host, *rest: print(host)
sys.argv[1:] = "serve", "toy", "--rest-port", "0", "--grpc-port", "0", "--device", "cpu"
runpy.run_module("agents_tk", run_name="__main__")
"""
    result = forked("-c", code, cwd=tmp_path)
    assert (result.stdout, started.exists()) == ("127.0.0.1\n", False)
    assert "starts only for --host 0.0.0.0" in result.stderr


def test_the_command_checks_its_device(tmp_path):
    flags = "--rest-port", 0, "--grpc-port", 0, "--device", "gpu:99"
    result = forked("-m", "agents_tk", "serve", tmp_path, *flags, check=False)
    assert (result.returncode, "--device is gpu:99" in result.stderr) == (1, True)


@pytest.mark.parametrize("changes", [{"host": "localhost"}, {"host": "::1"}, {"embedded": True}])
def test_tf_serving_starts_only_for_every_interface(started, serve, changes):
    assert (serve(**changes), started.exists()) == ([changes.get("host", "0.0.0.0")], False)


def test_without_tf_serving_the_embedded_server_takes_every_interface(started, serve):
    started.with_name(tf_serving.PROGRAM).unlink()
    assert serve() == ["0.0.0.0"]


def test_an_empty_host_does_not_mean_every_interface(serve):
    with pytest.raises(ValueError, match="--host is empty"):
        serve(host="")


@pytest.mark.slow
@pytest.mark.parametrize(("device", "cards"), [("auto", "5,7"), ("cpu", "-1"), ("gpu:1", "7")])
def test_tf_serving_is_announced_once_it_answers(started, serve, monkeypatch, device, cards):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    addresses, note = serve(device=device), json.loads(started.read_text())
    assert addresses == [f"127.0.0.1:{note[flag]}" for flag in ("--rest_api_port", "--port")]
    assert (note["--grpc_channel_arguments"], note["cards"]) == ("grpc.so_reuseport=0", cards)


@pytest.mark.parametrize("which", ["rest_port", "grpc_port"])
def test_a_taken_port_is_refused(started, serve, which):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        port = other.getsockname()[1]
        with pytest.raises(OSError, match=f"Cannot listen on 0.0.0.0:{port}"):
            serve(**{which: port})
    assert not started.exists()


def test_one_port_cannot_serve_both_protocols(started, serve):
    with pytest.raises(OSError, match="Cannot listen on"):
        serve(**dict.fromkeys(["rest_port", "grpc_port"], free_port()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("0", "stopped before it answered"),
        ("3", "stopped with status 3"),
        ("no REST", "does not answer over REST"),
        ("stranger", "does not answer over REST"),
    ],
)
def test_a_server_that_never_answers_is_an_error(started, serve, monkeypatch, fault, message):
    monkeypatch.setenv("FAULT", fault)
    monkeypatch.setattr(tf_serving, "_REST_SECONDS", 1)
    with pytest.raises(OSError, match=message):
        serve()
    with pytest.raises(ProcessLookupError):
        os.kill(json.loads(started.read_text())["pid"], 0)
