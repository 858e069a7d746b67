"""Atomic file writes, and folders that one process holds."""

import contextlib
import os
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

LOCK = ".lock"
# Closing any descriptor of a lock file lets go of it, so this process never tests its own.
_HELD_HERE: list[Path] = []


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Keras picks a format by the end of the name, so the mark goes in front.
    scratch = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_scratch(path: Path) -> None:
    """Removes what `replacing` has left in a process that was killed."""
    for scratch in path.parent.glob(f".{'[0-9a-f]' * 8}-{path.name}"):
        scratch.unlink()


def force_to_disk(folder: Path) -> None:
    """Makes a folder's list of names outlast a power cut, where the system can."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        os.fsync(descriptor)


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Makes a folder, and holds it against other processes until the block or this one ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("ab") as file, contextlib.ExitStack() as stack:
        # Unlike `flock`, this lock does not pass to an env's subprocess, which may outlive a kill.
        if _is_refused(file.fileno(), "F_TLOCK"):
            raise _taken(folder)
        _HELD_HERE.append(place := folder.resolve())
        stack.callback(_HELD_HERE.remove, place)
        yield


def require_free(folder: Path) -> None:
    """Raises if another process holds the folder."""
    if is_held(folder):
        raise _taken(folder)


def is_held(folder: Path) -> bool:
    """Whether another process holds the folder."""
    if folder.resolve() not in _HELD_HERE:
        with contextlib.suppress(OSError), (folder / LOCK).open("rb") as file:
            return _is_refused(file.fileno(), "F_TEST")
    return False


def _taken(folder: Path) -> OSError:
    return BlockingIOError(
        f"Another process is training in '{folder}'. Stop it, or use another folder."
    )


def _is_refused(descriptor: int, action: str) -> bool:
    try:
        if sys.platform != "win32":
            os.lockf(descriptor, getattr(os, action), 0)
    except OSError as error:  # Some network disks have no locks, which is no refusal.
        return isinstance(error, BlockingIOError | PermissionError)
    return False
