"""Numbered version folders under a base folder, as TF Serving polls them."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

SAVED_MODEL_FILE = "saved_model.pb"


def numbered(base: Path) -> dict[int, Path]:
    """Returns the versions under `base` by number."""
    children = base.iterdir() if base.is_dir() else ()
    return {int(c.name): c for c in children if c.name.isascii() and c.name.isdigit()}


def find_version(path: Path) -> Path:
    """Returns `path` if it is a version folder, or else the newest version under it."""
    if (path / SAVED_MODEL_FILE).is_file():
        return path
    versions = numbered(path)
    if not versions:
        raise FileNotFoundError(
            f"No exported policy at '{path}'. Expected a folder that holds {SAVED_MODEL_FILE}, "
            "or one that holds numbered versions."
        )
    return versions[max(versions)]


def publish(base: Path, write: Callable[[Path], None]) -> Path:
    """Has `write` fill a staging folder, then makes that the next version in one rename."""
    if base.exists() and not base.is_dir():
        raise NotADirectoryError(f"Cannot export to '{base}', which is a file. Name a folder.")
    if (base / SAVED_MODEL_FILE).exists():
        raise FileExistsError(
            f"'{base}' is itself a saved model. Export to a base folder, such as "
            f"'{base.parent}', and the next version number is added for you."
        )
    staging = base / f".staging-{uuid.uuid4().hex}"
    staging.mkdir(parents=True)
    try:
        write(staging)
        _flush(staging)
        while True:
            target = base / str(max(numbered(base), default=0) + 1)
            try:
                return staging.rename(target)
            except OSError:
                # A rename never replaces a full folder, so a writer that loses a race goes on.
                if not target.exists():
                    raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _flush(folder: Path) -> None:
    """Forces the files to disk, so that a power cut cannot leave a version with empty ones."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file, contextlib.suppress(OSError):
                os.fsync(file.fileno())
