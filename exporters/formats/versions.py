"""Numbered version folders under a base folder, as TF Serving polls them."""

import os
from collections.abc import Iterable
from pathlib import Path

from exporters.formats import SAVED_MODEL_FILE
from exporters.formats.staging import Write, fill, local_folder, locked, staged


def numbered(base: Path) -> dict[int, Path]:
    """Returns the versions under `base` by number, from the oldest."""
    children = base.iterdir() if base.is_dir() else ()
    return dict(sorted((int(c.name), c) for c in children if c.name.isascii() and c.name.isdigit()))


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


def require_base(base: Path) -> None:
    """Raises if the folder is one version, and so cannot hold others."""
    if (base / SAVED_MODEL_FILE).exists():
        raise FileExistsError(
            f"'{base}' is itself a saved model. Export to a base folder, such as "
            f"'{base.parent}', and the next version number is added for you."
        )


def own_folder(path: str | os.PathLike[str]) -> Path:
    """Returns a folder that one policy may be saved into, with no harm to any version."""
    folder = local_folder(path)
    is_version = folder in numbered(folder.parent).values() and (folder / SAVED_MODEL_FILE).exists()
    if is_version or any((x / SAVED_MODEL_FILE).exists() for x in numbered(folder).values()):
        raise FileExistsError(
            f"'{path}' {'is a version' if is_version else 'holds versions'}, which a server may be "
            "reading. Use `export` to add a version, or name another folder."
        )
    return folder


def publish(base: Path, write: Write, admit: Write = bool) -> Path:
    """Has `write` fill a staging folder, then makes that the next version in one rename.

    `admit` may refuse the folder by raising. No other version can appear meanwhile.
    """
    require_base(base)
    with staged(base) as staging:
        fill(staging, write)
        with locked(base):
            admit(staging)
            while True:
                target = base / str(max(numbered(base), default=0) + 1)
                try:
                    return staging.rename(target)
                except OSError:
                    # A rename never replaces a full folder, so even with no lock a loser goes on.
                    if not target.exists():
                        raise


def remove(base: Path, versions: Iterable[Path]) -> None:
    """Takes versions out of view in one rename each, and then deletes them."""
    with staged(base) as waste, locked(base):
        for version in versions:
            if version.exists():
                version.rename(waste / version.name)
