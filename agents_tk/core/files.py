"""Atomic file writes, errors for damaged files, and folders that one process holds."""

import contextlib
import os
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

LOCK = ".lock"
# What comes of text that is not JSON, or of JSON with other contents than a reader expects.
DAMAGE = AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError
_RENAME_WAITS = 0.01, 0.05, 0.2, 0.5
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
        rename(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def rename(source: Path, target: Path) -> Path:
    """Windows refuses while a reader or a virus scanner has either open, so this tries again."""
    for seconds in _RENAME_WAITS:
        with contextlib.suppress(PermissionError):
            return source.replace(target)
        time.sleep(seconds)
    return source.replace(target)


def damaged(path: str | os.PathLike[str], cause: BaseException, way_out: str) -> ValueError:
    """Returns the error for a file that cannot be understood."""
    text = f"missing: {cause}" if isinstance(cause, KeyError) else str(cause).rstrip(".")
    return ValueError(f"'{path}' is damaged ({text[:200] or type(cause).__name__}). {way_out}")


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
    with contextlib.ExitStack() as stack:
        if (place := folder.resolve()) not in _HELD_HERE:
            file = stack.enter_context((folder / LOCK).open("ab"))
            if _is_refused(file.fileno(), keep=True):
                raise _taken(folder)
        _HELD_HERE.append(place)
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
            return _is_refused(file.fileno(), keep=False)
    return False


def _taken(folder: Path) -> OSError:
    return BlockingIOError(
        f"Another process is training in '{folder}'. Stop it, or use another folder."
    )


def _is_refused(descriptor: int, keep: bool) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            if not keep:
                msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)
        elif hasattr(os, "lockf"):
            # Unlike `flock`, this does not pass to an env's subprocess, which may outlive a kill.
            os.lockf(descriptor, os.F_TLOCK if keep else os.F_TEST, 0)
    except OSError as error:  # Some network disks have no locks, which is no refusal.
        return isinstance(error, BlockingIOError | PermissionError)
    return False
