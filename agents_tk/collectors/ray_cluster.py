"""Joining a Ray cluster, or starting a private one that talks only to loopback."""

import contextlib
import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import psutil

from exporters.extras import needing_extra

# Ray reads it once in a process.
_TOKEN = secrets.token_hex(32)
_LOOPBACK = ("localhost", "127.", "[::1]")
_SECONDS_TO_EXIT = 5


def import_ray() -> Any:
    """Returns the module."""
    with needing_extra("ray", "Training with workers"):
        import ray
    return ray


@contextlib.contextmanager
def staying_local() -> Iterator[None]:
    """Keeps the nodes that start or connect in the block from looking outward."""
    import_ray()
    from ray._private import node, ray_constants

    variables = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        # Otherwise Ray finds its own address by a route to a public DNS server, and listens there.
        mock.patch.dict(os.environ, variables),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage reports off, this asks for three clouds' metadata.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        yield


@contextlib.contextmanager
def connected(address: str | None, cpus: int) -> Iterator[Any]:
    """Yields Ray, connected. A connection that the user has made is used, and left open."""
    ray = import_ray()
    if ray.is_initialized():
        if address:
            raise ValueError(
                f"Ray is connected already, so leave `ray_address` out, not {address!r}."
            )
        yield ray
        return
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    with contextlib.ExitStack() as stack:
        if address is None or address.startswith(_LOOPBACK):
            stack.enter_context(staying_local())
        if address is None:
            # Without a token, any user of this machine could run code there.
            variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN}
            stack.enter_context(mock.patch.dict(os.environ, variables))
            # Ray's sockets go in there, and their paths must be short.
            parent = "/tmp" if len(tempfile.gettempdir()) > 16 and os.name == "posix" else None
            scratch = stack.enter_context(
                tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True)
            )
            # To describe a TPU it would ask for metadata too.
            options |= {"num_cpus": cpus, "num_gpus": 0, "resources": {"TPU": 0}}
            options |= {"include_dashboard": False, "_temp_dir": scratch}
        stack.callback(_shut_down, ray, set(psutil.Process().children()))
        with _keeping_handlers():
            ray.init(address or "local", **options)
        yield ray


@contextlib.contextmanager
def _keeping_handlers() -> Iterator[None]:
    """Ray takes over SIGTERM, on which a checkpoint may be due."""
    handler, hook = signal.getsignal(signal.SIGTERM), sys.excepthook
    try:
        yield
    finally:
        sys.excepthook = hook
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler or signal.SIG_DFL)


def _shut_down(ray: Any, others: set[psutil.Process]) -> None:
    """Ray does not wait for its workers to end, nor for what their envs have started."""
    processes: list[psutil.Process] = []
    for child in set(psutil.Process().children()) - others:
        with contextlib.suppress(psutil.Error):
            processes += child.children(recursive=True) if child.name() == "raylet" else []
    ray.shutdown()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs([x for x in processes if _is_alive(x)], _SECONDS_TO_EXIT)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
