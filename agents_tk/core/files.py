"""Folders that one process holds against the others."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

LOCK = ".lock"
# Closing any descriptor of a lock file lets go of it, so this process never tests its own.
_HELD_HERE: list[Path] = []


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


def give_back(folder: Path, made: list[Path]) -> None:
    """Removes a folder's lock, and the folders that were made for it if they are empty."""
    with contextlib.suppress(OSError):  # Something else has moved in.
        (folder / LOCK).unlink(missing_ok=True)
        for path in made:
            path.rmdir()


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
