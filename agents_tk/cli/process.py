"""The flags of `agents-tk train` that concern its process, and are no part of a run."""

import logging
import os
import re
import signal
import threading
import time
from typing import Any

import click

from agents_tk.cli.reporting import import_quietly
from agents_tk.external import opened

# For a managed trainer to finish by itself, and then to heed SIGTERM.
_GRACE_SECONDS = 120


def _device(context: click.Context, parameter: click.Parameter, text: str) -> str:
    if not re.fullmatch(r"auto|cpu|gpu(:[0-9]{1,3})?", text := text.strip().lower()):
        raise click.BadParameter(f"it must be auto, cpu, gpu or gpu:N, not {text!r}.")
    return text


def process_options(command: Any) -> Any:
    """Adds `device`, `log_level` and `managed`."""
    levels = click.Choice(["debug", "info", "warning", "error"], case_sensitive=False)
    options = [
        click.option(
            "--device",
            default="auto",
            show_default=True,
            callback=_device,
            help="auto, cpu, gpu or gpu:N.",
        ),
        click.option(
            "--log-level",
            type=levels,
            help="What to say of simulators.  [default: info; with --quiet, warning]",
        ),
        click.option(
            "--managed",
            is_flag=True,
            help="Stop training on simulators once standard input closes, or has a line.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def set_up(device: str, log_level: str, managed: bool) -> None:
    """Applies those flags, before TensorFlow has run anything."""
    logger = logging.getLogger("agents_tk")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(log_level.upper())
    logger.propagate = False
    if managed:
        threading.Thread(target=_stop_with_input, daemon=True).start()
    if device != "auto":
        config = import_quietly("tensorflow").config
        cards, index = config.list_physical_devices("GPU"), int(device.partition(":")[2] or 0)
        if device != "cpu" and index >= len(cards):
            raise ValueError(
                f"--device is {device}, and TensorFlow finds {len(cards)} GPU(s). Use cpu or auto."
            )
        config.set_visible_devices([] if device == "cpu" else [cards[index]], "GPU")


def _stop_with_input() -> None:
    os.read(0, 1)
    deadline = time.monotonic() + _GRACE_SECONDS
    while time.monotonic() < deadline:
        # Again and again, since the address may not be open yet.
        opened.stop_all()
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)
