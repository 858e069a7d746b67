"""Choosing between TF Serving and the embedded server, and starting the one chosen."""

import dataclasses
import functools
import logging
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from exporters.formats import SAVED_MODEL_FILE, versions
from exporters.serving import embedded, server_config, tf_serving
from exporters.serving.models import Models
from exporters.serving.tf_serving import EVERYWHERE, PROGRAM

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Plan:
    """What to serve, and where. `agents-tk serve --help` explains each field."""

    base: Path
    name: str | None
    host: str
    rest_port: int
    grpc_port: int
    labels: Mapping[str, int]
    all_versions: bool
    embedded: bool
    device: str  # For TF Serving. The embedded server uses the devices visible to this process.


def serve(plan: Plan) -> None:
    """Serves until it is stopped."""
    with tempfile.TemporaryDirectory() as scratch:
        plan = _settle(plan, Path(scratch))
        name, ports = str(plan.name), (plan.rest_port, plan.grpc_port)
        announce = functools.partial(_announce, name)
        program = None if plan.embedded else shutil.which(PROGRAM)
        if program and plan.host == EVERYWHERE:
            _log.info(f"Starting {program}, which listens on every interface.")
            config = Path(scratch, server_config.MODELS_FILE)
            text = server_config.models_config(name, str(plan.base), plan.labels, plan.all_versions)
            config.write_text(text, encoding="utf-8")
            tf_serving.run(program, config, name, plan.device, ports, announce)
            return
        advice = "For production, use TF Serving."
        if program:
            advice = (
                "TF Serving cannot listen on one address alone, so it starts only for --host "
                f"{EVERYWHERE}, which opens the ports to the network."
            )
        _log.info(f"Starting the embedded server on {plan.host}. {advice}")
        models = Models(plan.base, name, plan.labels, plan.all_versions)
        embedded.run(models, plan.host, *ports, announce)


def _settle(plan: Plan, scratch: Path) -> Plan:
    if not plan.host.strip():
        # To a socket, no address means all of them.
        raise ValueError(f"--host is empty. Give an address, or {EVERYWHERE} for every interface.")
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


def _announce(name: str, rest_address: str, grpc_address: str) -> None:
    print(f"REST: http://{rest_address}/v1/models/{name}")
    print(f"gRPC: grpc://{grpc_address}/{name}", flush=True)
