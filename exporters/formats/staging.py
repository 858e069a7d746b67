"""Atomic writes: files and folders are written out of sight, and renamed once they are whole."""

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from exporters.formats import POLICY_SPECS_PBTXT, SAVED_MODEL_FILE

_PREFIX = ".staging-"
_RENAME_WAITS = 0.01, 0.05, 0.2, 0.5

FolderName = str | os.PathLike[str]
Write = Callable[[Path], object]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Keras picks a format by the end of the name, so the random part goes in front.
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


def remove_scratch(path: Path) -> None:
    """Removes what `replacing` has left in a process that was killed."""
    for scratch in path.parent.glob(f".{'[0-9a-f]' * 8}-{path.name}"):
        scratch.unlink()


def force_to_disk(folder: Path) -> None:
    """Makes a folder's list of names outlast a power cut, where the system can."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        os.fsync(descriptor)


def local_folder(path: str | os.PathLike[str]) -> Path:
    """Returns the path of a folder that exists or can be made."""
    if "://" in str(path):
        raise ValueError(f"Write to a local folder, then upload it. Received: '{path}'")
    folder = Path(path).expanduser()
    for part in (folder, *folder.parents):
        if part.exists() and not part.is_dir():
            raise NotADirectoryError(f"Cannot write to '{part}', which is a file. Name a folder.")
    return folder


@contextlib.contextmanager
def locked(folder: Path, wait: bool = True, shared: bool = False) -> Iterator[bool]:
    """Holds a folder against other threads and processes, and yields whether it could.

    Any number may hold it `shared` at once.
    """
    with contextlib.ExitStack() as stack:
        held = False
        # Windows and some network disks have no such locks. Exports are still whole there.
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            fcntl.flock(descriptor, kind | (0 if wait else fcntl.LOCK_NB))
            held = True
        yield held


@contextlib.contextmanager
def staged(parent: Path) -> Iterator[Path]:
    """Yields an empty, hidden folder, and removes it. So too any that a killed process has left."""
    parent.mkdir(parents=True, exist_ok=True)
    folder = parent / f"{_PREFIX}{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        with locked(parent):
            for other in staged_folders(parent):
                with locked(other, wait=False) as is_abandoned:
                    if is_abandoned:
                        shutil.rmtree(other, ignore_errors=True)
            folder.mkdir()
            stack.enter_context(locked(folder))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def staged_folders(parent: Path) -> Iterable[Path]:
    """Returns those that `staged` has made, whether or not their process lives."""
    return parent.glob(_PREFIX + "[0-9a-f]" * 32)


def fill(folder: Path, write: Write) -> None:
    """Calls `write`, and forces its files to disk, so that a power cut cannot empty them."""
    write(folder)
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file, contextlib.suppress(OSError):
                os.fsync(file.fileno())


def place(folder: Path, write: Write) -> None:
    """Makes `folder` in one rename. If it exists, only what `write` wrote is replaced in it."""
    is_new = not folder.exists()
    with staged(folder.parent if is_new else folder) as staging:
        fill(staging, write)
        if is_new and not folder.exists():
            staging.rename(folder)
            return
        # Readers take these two as signs that all else is there.
        last = [
            name for name in (SAVED_MODEL_FILE, POLICY_SPECS_PBTXT) if (staging / name).exists()
        ]
        for name in reversed(last):
            (folder / name).unlink(missing_ok=True)
        files = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
        for file in [*(file for file in files if str(file) not in last), *map(Path, last)]:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (staging / file).replace(folder / file)
