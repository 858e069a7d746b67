"""Starting TF Serving if it is installed, and the embedded server if not."""

import contextlib
import dataclasses
import logging
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from exporters import server_config, versions
from exporters.graph_session import SAVED_MODEL_FILE
from exporters.serving import embedded
from exporters.serving.models import Models

PROGRAM = "tensorflow_model_server"
LOOPBACK, EVERYWHERE = "127.0.0.1", "0.0.0.0"
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Plan:
    """What to serve, and where. `agents-tk serve --help` explains each field."""

    base: Path
    name: str | None
    host: str | None
    rest_port: int
    grpc_port: int
    labels: Mapping[str, int]
    all_versions: bool
    embedded: bool


def serve(plan: Plan) -> None:
    """Serves until it is stopped."""
    with tempfile.TemporaryDirectory() as scratch:
        plan = _settle(plan, Path(scratch))
        # TF Serving cannot be told to listen on one address alone.
        program = shutil.which(PROGRAM) if plan.host in (None, EVERYWHERE) else None
        if program and not plan.embedded:
            _run_program(program, plan, Path(scratch))
        else:
            _log.info("Starting the embedded server. For production, use TF Serving.")
            models = Models(plan.base, str(plan.name), plan.labels, plan.all_versions)
            addresses = plan.host or LOOPBACK, plan.rest_port, plan.grpc_port
            embedded.run(models, *addresses, lambda *both: _announce(plan, *both))


def _settle(plan: Plan, scratch: Path) -> Plan:
    base = named_after = plan.base.resolve()
    if (base / SAVED_MODEL_FILE).exists():
        # Servers take only base folders, so a lone version gets one of its own.
        is_numbered = base in versions.numbered(base.parent).values()
        named_after, link = base.parent if is_numbered else base, base.name if is_numbered else "1"
        (scratch / link).symlink_to(base, target_is_directory=True)
        base = scratch
    name = server_config.default_name(named_after) if plan.name is None else plan.name
    for word in (name, *plan.labels):
        if not re.fullmatch(r"[A-Za-z0-9_.-]+", word) or not word.strip("."):
            raise ValueError(
                f"{word!r} goes into URLs, so use only letters, digits, _, - and dots."
            )
    present = list(versions.numbered(base))
    for label, number in plan.labels.items():
        if number not in present:
            raise ValueError(
                f"The label {label!r} needs version {number}, but there are {present}."
            )
    if not present:
        _log.warning(f"'{base}' has no numbered version yet. The first will be served once it has.")
    all_versions = plan.all_versions or bool(plan.labels)
    return dataclasses.replace(plan, base=base, name=name, all_versions=all_versions)


def _run_program(program: str, plan: Plan, scratch: Path) -> None:
    config = scratch / server_config.MODELS_FILE
    text = server_config.models_config(
        str(plan.name), str(plan.base), plan.labels, plan.all_versions
    )
    config.write_text(text, encoding="utf-8")
    rest_port, grpc_port = plan.rest_port or _free_port(), plan.grpc_port or _free_port()
    if plan.host is None:
        _log.warning(f"{PROGRAM} listens on all interfaces. For loopback only, add --embedded.")
    command = [
        program,
        f"--port={grpc_port}",
        f"--rest_api_port={rest_port}",
        f"--model_config_file={config}",
        "--allow_version_labels_for_unavailable_models=true",
    ]
    _log.info(f"Starting {program}.")
    with subprocess.Popen(command) as process:
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        _announce(plan, f"{LOOPBACK}:{rest_port}", f"{LOOPBACK}:{grpc_port}")
        with contextlib.suppress(KeyboardInterrupt):
            process.wait()
        process.terminate()
    if process.returncode not in (0, -signal.SIGINT, -signal.SIGTERM):
        raise OSError(f"{PROGRAM} has stopped with status {process.returncode}. Its log says why.")


def _announce(plan: Plan, rest_address: str, grpc_address: str) -> None:
    print(f"REST: http://{rest_address}/v1/models/{plan.name}")
    print(f"gRPC: grpc://{grpc_address}/{plan.name}", flush=True)


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]
