"""Starting TensorFlow quickly, and without its chatter. This imports nothing heavy."""

import contextlib
import gc
import os
import subprocess
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from typing import Any

_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_IS_CHOSEN = _LEVEL in os.environ
# Notes, and CUDA's report that there is no driver or no card, each with the lines that follow it.
_CHATTER = (
    r"WARNING: All log messages before absl|I\d{4} .*\.cc?:\d+\]|To enable the following instr"
    r"|E\d{4} .*cuInit.*(UNKNOWN ERROR \((303|34)\)|CUDA_ERROR_NO_DEVICE)"
)
_FILTER = f"""
import re, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
is_hidden = False
for line in sys.stdin.buffer:
    is_more = is_hidden and re.match(rb"=== Source Location|external/|\\s*$", line)
    if not (is_hidden := is_more or re.match({_CHATTER.encode()!r}, line)):
        sys.stderr.buffer.write(line)
        sys.stderr.flush()
"""


def prepare() -> None:
    """Sets TensorFlow's defaults. Its warnings and errors still show."""
    set_level("1")
    if "tensorflow" not in sys.modules:
        sys.meta_path.insert(0, _QuietImport())
        # oneDNN's convolution of a single image, as in acting, takes about a hundred times as long.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


def set_level(level: str) -> None:
    """Hides logs up to notes (1), warnings (2) or errors (3), unless the user has set a level."""
    if not _IS_CHOSEN:
        os.environ[_LEVEL] = level


class _QuietImport:
    """Whoever imports TensorFlow, it prints some lines that heed no level."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec = name == "tensorflow" and PathFinder.find_spec(name, path)
        if not (spec and spec.loader):
            return None
        loader: Any = spec.loader
        loader.exec_module = without_chatter()(without_collecting()(loader.exec_module))
        return spec


@contextlib.contextmanager
def without_chatter() -> Iterator[None]:
    """Filters standard error. Another process does so, or a crash would lose its last words."""
    with contextlib.ExitStack() as undo:
        if os.environ.get(_LEVEL) != "0" and not getattr(sys, "frozen", False):
            with contextlib.suppress(OSError):  # There may be no standard error, or no Python.
                _divert(undo)
        yield


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Importing and tracing make objects by the million, which Python would keep walking."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _divert(undo: contextlib.ExitStack) -> None:
    undo.callback(os.close, screen := os.dup(2))
    process = subprocess.Popen([sys.executable, "-IS", "-c", _FILTER], stdin=subprocess.PIPE)
    assert process.stdin
    undo.enter_context(contextlib.suppress(subprocess.TimeoutExpired))
    undo.callback(process.wait, 1)  # Anything that is started meanwhile holds the pipe open.
    undo.callback(os.dup2, screen, 2)
    with process.stdin:
        os.dup2(process.stdin.fileno(), 2)
