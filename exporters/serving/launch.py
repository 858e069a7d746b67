"""Choosing between TF Serving and the embedded server, and starting the one chosen."""

import contextlib
import dataclasses
import functools
import logging
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from exporters.formats import SAVED_MODEL_FILE, models_config, versions
from exporters.formats.models_config import ConfigFile
from exporters.serving import embedded, tf_serving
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
    with tempfile.TemporaryDirectory() as scratch, _holding_named_versions(plan):
        source = _source(plan, Path(scratch))
        name, ports = source().model_config_list.config[0].name, (plan.rest_port, plan.grpc_port)
        announce = functools.partial(_announce, name)
        program = None if plan.embedded else shutil.which(PROGRAM)
        if program and plan.host == EVERYWHERE:
            _log.info(f"Starting {program}, which listens on every interface.")
            tf_serving.run(program, source, Path(scratch), plan.device, ports, announce)
            return
        advice = "For production, use TF Serving."
        if program:
            advice = (
                "TF Serving cannot listen on one address alone, so it starts only for --host "
                f"{EVERYWHERE}, which opens the ports to the network."
            )
        _log.info(f"Starting the embedded server on {plan.host}. {advice}")
        embedded.run(Models(source), plan.host, *ports, announce)


@contextlib.contextmanager
def _holding_named_versions(plan: Plan) -> Iterator[None]:
    """Keeps them from being pruned. The base has no record of what a command line names."""
    present = versions.numbered(plan.base)
    named = [present[number] for number in plan.labels.values() if number in present]
    with contextlib.ExitStack() as stack:
        for folder in [plan.base] if (plan.base / SAVED_MODEL_FILE).exists() else named:
            stack.enter_context(versions.held(folder))
        yield


def _source(plan: Plan, scratch: Path) -> Callable[[], Any]:
    """Returns a function that gives the present `ModelServerConfig`, with the base's own first."""
    if not plan.host.strip():
        # To a socket, no address means all of them.
        raise ValueError(f"--host is empty. Give an address, or {EVERYWHERE} for every interface.")
    read = _from_file(plan) if plan.base.is_file() else _from_folder(plan, scratch)
    last, problem = read(), ""

    def read_or_keep() -> Any:
        nonlocal last, problem
        try:
            last, problem = read(), ""
        except (OSError, ValueError) as error:
            if problem != str(error):
                _log.warning(f"The last config stays. {(problem := str(error))}")
        return last

    return read_or_keep


def _from_file(plan: Plan) -> Callable[[], Any]:
    if plan.name or plan.labels or plan.all_versions:
        raise ValueError(
            "A config file sets the names, labels and versions. Leave those flags out."
        )

    def read() -> Any:
        plan.base.stat()  # One that has gone is no reason to serve something else.
        file = ConfigFile(plan.base.absolute())
        models = file.config.model_config_list.config
        # The file is written for a container, which mounts its folder somewhere else.
        if file.own and not (mount := Path(file.own.base_path)).is_dir():
            for model in models:
                if Path(model.base_path).is_relative_to(mount):
                    model.base_path = str(
                        file.path.parent / Path(model.base_path).relative_to(mount)
                    )
        own_name = file.own.name if file.own else None
        models.sort(key=lambda model: model.name != own_name)
        return file.config

    return read


def _from_folder(plan: Plan, scratch: Path) -> Callable[[], Any]:
    base = named_after = plan.base.resolve()
    if (base / SAVED_MODEL_FILE).exists():
        # Servers take only base folders, so a lone version gets one of its own.
        is_numbered = base in versions.numbered(base.parent).values()
        named_after, link = base.parent if is_numbered else base, base.name if is_numbered else "1"
        (scratch / link).symlink_to(base, target_is_directory=True)
        base = scratch
    name = models_config.default_name(named_after) if plan.name is None else plan.name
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
        _log.warning(f"'{base}' has no live version yet. The first will be served once it has.")
    options = plan.labels, plan.all_versions or bool(plan.labels)
    return lambda: models_config.parse(
        models_config.text_for(name, str(base), versions.label_copies(base), *options)
    )


def _announce(name: str, rest_address: str, grpc_address: str) -> None:
    print(f"REST: http://{rest_address}/v1/models/{name}")
    print(f"gRPC: grpc://{grpc_address}/{name}", flush=True)
