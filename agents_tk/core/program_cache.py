"""Keeping XLA's programs for a CPU in the user's cache folder.

TensorFlow can save and load them, but it trusts whatever it finds, and fails if it cannot write.
So its folder is in memory. A program is copied there from a checksummed file just before it is
needed, and out again once it has been compiled.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import threading
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import tensorflow as tf

from agents_tk.core.xla_flags import FOLDER_IN_MEMORY
from agents_tk.core.xla_start import programs_in_memory, start
from exporters.formats.staging import replacing

VARIABLE = "AGENTS_TK_CACHE"
MOST_BYTES = 500 * 2**20
# With the processor, these decide what XLA makes of a function.
_OPTIONS = "XLA_FLAGS", "TF_XLA_FLAGS", "TF_NUM_INTRAOP_THREADS", "TF_ENABLE_ONEDNN_OPTS"
_PATTERN = "*program-1-*.zip"
_LOCK = threading.RLock()


@contextlib.contextmanager
def compiling(name: str) -> Iterator[None]:
    """Make the first call of a function that has its canonical name inside this."""
    with _LOCK:
        path, before = _path(name), programs_in_memory()
        try:
            restored = _restore(path) if path else set()
            yield
            if path and (made := programs_in_memory() - before - restored):
                with contextlib.suppress(OSError):  # It is only a cache.
                    _save(path, made)
        except tf.errors.OpError:
            if path:
                with contextlib.suppress(OSError):
                    path.unlink()
            raise
        finally:
            for file in programs_in_memory():  # Those of the user's own functions too.
                tf.io.gfile.remove(f"{FOLDER_IN_MEMORY}/{file}")
    if platform.libc_ver()[0] == "glibc":  # It would keep the 300 MB that the compiler has freed.
        ctypes.CDLL(None).malloc_trim(0)


def _path(name: str) -> Path | None:
    folder = os.environ.get(VARIABLE, "").strip() or platformdirs.user_cache_dir("agents-tk")
    if folder.lower() == "off":
        return None
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    key = name, _machine(), start(), threads, [os.environ.get(x) for x in _OPTIONS]
    digest = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    return Path(folder).expanduser() / _PATTERN[1:].replace("*", digest)


@functools.cache
def _machine() -> list[object]:
    """A home folder may be shared by machines whose instructions differ."""
    facts: list[object] = [tf.version.VERSION, tf.version.GIT_VERSION, tf.version.COMPILER_VERSION]
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return [*facts, platform.uname(), os.cpu_count()]
    kinds = "model name", "flags", "Features", "CPU part"
    return [*facts, sorted({x for x in lines if x.startswith(kinds)}), len(os.sched_getaffinity(0))]


def _restore(path: Path) -> set[str]:
    """Returns the files that it has given TensorFlow: none, if the entry is missing or damaged."""
    try:
        if hasattr(os, "getuid") and path.stat().st_uid != os.getuid():
            return set()  # It is machine code, which would run as this user.
        with zipfile.ZipFile(path) as entry:
            files = {Path(x).name: entry.read(x) for x in entry.namelist()}
    except (EOFError, OSError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error):
        return set()
    with contextlib.suppress(OSError):
        os.utime(path)
    tf.io.gfile.makedirs(FOLDER_IN_MEMORY)
    for name, data in files.items():
        with tf.io.gfile.GFile(f"{FOLDER_IN_MEMORY}/{name}", "wb") as file:
            file.write(data)
    return set(files)


def _save(path: Path, files: set[str]) -> None:
    """Then removes the entries that have gone unused for longest, until the rest fit."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with replacing(path) as scratch:
        scratch.touch(0o600)  # A program holds the constants of the user's env.
        with zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as entry:
            for name in files:
                with tf.io.gfile.GFile(f"{FOLDER_IN_MEMORY}/{name}", "rb") as file:
                    entry.writestr(name, file.read())
    total, entries = 0, [(x.stat(), x) for x in path.parent.glob(_PATTERN)]
    for status, file in sorted(entries, key=lambda x: -x[0].st_mtime):
        if total + status.st_size > MOST_BYTES:
            file.unlink(missing_ok=True)
        else:
            total += status.st_size
