"""Checkpoint folders: numbered in the order of saving, whole or absent, and checksummed."""

import json
import re
import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path

from exporters.formats import staging
from exporters.formats.staging import force_to_disk, rename
from exporters.formats.versioned import DAMAGE, NewerFormat, StoredFormat, checksum

FORMAT = StoredFormat("checkpoint", 1)
MANIFEST = "checkpoint.json"
BEST = "best"


class AllDamaged(ValueError):
    """There are checkpoints, and none is whole."""


def listed(parent: Path) -> list[Path]:
    """Returns the checkpoints in a folder, from the newest."""
    children = parent.iterdir() if parent.is_dir() else ()
    found = [path for path in children if re.fullmatch(r"[0-9]+-step-[0-9]+", path.name)]
    return sorted(found, key=_number, reverse=True)


def publish(parent: Path, env_steps: int, write: staging.Write) -> Path:
    """Has `write` fill a hidden folder, and makes that the newest checkpoint in one rename."""

    def write_with_manifest(folder: Path) -> None:
        write(folder)
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        sums = {path.relative_to(folder).as_posix(): checksum(path) for path in files}
        manifest = FORMAT.header() | {"sha256": sums}
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")

    with staging.staged(parent) as scratch:
        staging.fill(scratch, write_with_manifest)
        force_to_disk(scratch)
        number = max(map(_number, listed(parent)), default=0) + 1
        folder = rename(scratch, parent / f"{number:06}-step-{env_steps}")
    # Older ones are removed next, which a power cut must not put before the rename.
    force_to_disk(parent)
    return folder


def remove_unfinished(parent: Path) -> None:
    """Removes what killed saves have left in a folder that this process holds.

    `staging` does so only where folders can be locked, which on Windows they cannot.
    """
    for folder in (parent, parent / BEST):
        for scratch in staging.staged_folders(folder):
            shutil.rmtree(scratch, ignore_errors=True)


def first_whole(folders: Iterable[Path]) -> Path | None:
    """Names each damaged checkpoint in a warning, until one is whole."""
    for folder in folders:
        if not (damage := _damage(folder)):
            return folder
        warnings.warn(
            f"The checkpoint '{folder}' is damaged ({damage}), so it is skipped.", stacklevel=3
        )
    return None


def find(path: Path) -> Path:
    """Returns `path` if it is a checkpoint, or else the newest whole one in it, or the best."""
    candidates = [path] if (path / MANIFEST).exists() else listed(path) + listed(path / BEST)
    if not candidates:
        raise FileNotFoundError(f"There is no checkpoint in '{path}'.")
    if not (folder := first_whole(candidates)):
        raise AllDamaged(
            f"Every checkpoint in '{path}' is damaged. Restore one from a backup, or move the "
            "folder away to start afresh."
        )
    return folder


def _damage(folder: Path) -> str | None:
    name = MANIFEST
    try:
        manifest = FORMAT.checked(json.loads((folder / MANIFEST).read_bytes()), folder)
        for name, expected in manifest["sha256"].items():
            if not (folder / name).is_file():
                return f"{MANIFEST} lists {name!r}, which is not there"
            if checksum(folder / name) != expected:
                return f"{name} does not match its checksum in {MANIFEST}"
        return None if manifest["sha256"] else f"{MANIFEST} lists no file"
    except NewerFormat:
        raise
    except (OSError, *DAMAGE) as error:
        return f"{name} cannot be read: {error}"


def _number(folder: Path) -> int:
    return int(folder.name.partition("-")[0])
