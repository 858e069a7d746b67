"""Running TF Serving's own program."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc
import urllib3
from google.protobuf import text_format
from tensorflow_serving.apis import get_model_status_pb2, model_service_pb2_grpc

from exporters.formats.models_config import MODELS_FILE
from exporters.formats.staging import replacing
from exporters.serving.limits import cannot_listen
from exporters.serving.server_config import MONITORING, MONITORING_FILE

PROGRAM = "tensorflow_model_server"
EVERYWHERE = "0.0.0.0"
_LOOPBACK = "127.0.0.1"
_PROBE_SECONDS = 0.1
_REST_SECONDS = 10
_POLL_SECONDS = 1


def run(
    program: str,
    read_config: Callable[[], Any],
    scratch: Path,
    device: str,
    ports: tuple[int, int],
    announce: Callable[[str, str], None],
) -> None:
    """Serves on the REST and gRPC `ports`. `announce` gets both addresses, once they answer."""
    rest_port, grpc_port = _free_ports(*ports)
    addresses = f"{_LOOPBACK}:{rest_port}", f"{_LOOPBACK}:{grpc_port}"
    config, monitoring = scratch / MODELS_FILE, scratch / MONITORING_FILE
    monitoring.write_text(MONITORING)
    _write(config, first := read_config())
    name = first.model_config_list.config[0].name
    command = [
        program,
        f"--port={grpc_port}",
        f"--rest_api_port={rest_port}",
        f"--model_config_file={config}",
        f"--model_config_file_poll_wait_seconds={_POLL_SECONDS}",
        f"--monitoring_config_file={monitoring}",
        # A version that fails to load would hold up every change, a rollback too, for minutes.
        "--max_num_load_retries=0",
        "--allow_version_labels_for_unavailable_models=true",
        # By default a second server would share a port with the first, and take half its requests.
        "--grpc_channel_arguments=grpc.so_reuseport=0",
    ]
    with subprocess.Popen(command, env=os.environ | _visible_cards(device)) as process:
        before = signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        try:
            with contextlib.suppress(KeyboardInterrupt):
                if _comes_up(process, name, *addresses):
                    announce(*addresses)
                    while process.poll() is None:
                        with contextlib.suppress(subprocess.TimeoutExpired):
                            process.wait(_POLL_SECONDS / 2)
                        _write(config, read_config())
                elif process.returncode == 0:
                    raise OSError(f"{PROGRAM} has stopped before it answered. Its log says why.")
        finally:
            process.terminate()
            signal.signal(signal.SIGTERM, before)
    if process.returncode not in (0, -signal.SIGINT, -signal.SIGTERM):
        raise OSError(f"{PROGRAM} has stopped with status {process.returncode}. Its log says why.")


def _write(path: Path, config: Any) -> None:
    text = text_format.MessageToString(config).encode()
    if not path.exists() or path.read_bytes() != text:
        with replacing(path) as scratch:
            scratch.write_bytes(text)


def _visible_cards(device: str) -> dict[str, str]:
    """TF Serving has no flag for a device. `gpu:N` counts among the cards that are visible now."""
    if device == "auto":
        return {}
    card = "-1" if device == "cpu" else device.partition(":")[2] or "0"
    if device != "cpu" and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")):
        card = visible.split(",")[int(card)]
    return {"CUDA_VISIBLE_DEVICES": card}


def _free_ports(*ports: int) -> list[int]:
    """Picks a port for each 0. If its REST port is taken, TF Serving only logs that and goes on."""
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    with contextlib.ExitStack() as stack:
        found = []
        for port in ports:
            try:
                probe = socket.create_server(("", port), family=family, dualstack_ipv6=both)
            except OSError as error:
                raise cannot_listen(f"{EVERYWHERE}:{port}") from error
            found.append(stack.enter_context(probe).getsockname()[1])
        return found


def _comes_up(process: subprocess.Popen[bytes], name: str, rest: str, grpc_address: str) -> bool:
    """TF Serving loads the model, however long that takes, then opens gRPC, and then REST."""
    while process.poll() is None and not _grpc_answers(grpc_address, name):
        time.sleep(_PROBE_SECONDS)
    deadline = time.monotonic() + _REST_SECONDS
    while process.poll() is None and not _rest_answers(rest, name):
        if time.monotonic() > deadline:
            raise OSError(
                f"{PROGRAM} does not answer over REST at {rest}, so it was stopped. Its log says "
                "why. If the port was taken meanwhile, choose another."
            )
        time.sleep(_PROBE_SECONDS)
    return process.poll() is None


def _grpc_answers(address: str, name: str) -> bool:
    request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": name})
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(request, timeout=2)
        except grpc.RpcError as error:
            return error.code() == grpc.StatusCode.NOT_FOUND  # There is no version yet.
    return True


def _rest_answers(address: str, name: str) -> bool:
    url = f"http://{address}/v1/models/{name}"
    try:
        reply = urllib3.request("GET", url, timeout=2, retries=False).json()
    except (urllib3.exceptions.HTTPError, ValueError):
        return False
    return isinstance(reply, dict) and ("model_version_status" in reply or "error" in reply)
