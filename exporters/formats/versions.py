"""Numbered version folders under a base folder, as TF Serving polls them."""

import os
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from exporters.formats import SAVED_MODEL_FILE
from exporters.formats.ledger import LEDGER_FILE, Ledger
from exporters.formats.staging import Write, fill, local_folder, locked, staged

STAGED, WITHDRAWN, LABELS = "staged", "withdrawn", "labels"
# It goes into URLs and the names of folders, on disks that may ignore case.
LABEL = re.compile(r"[a-z][a-z0-9_-]{0,62}")
# A lock on the version's own folder would make a writer wait, such as one of a converted policy.
_HELD_PART = "variables"


def numbered(base: Path) -> dict[int, Path]:
    """Returns the versions under `base` by number, from the oldest."""
    children = base.iterdir() if base.is_dir() else ()
    return dict(sorted((int(c.name), c) for c in children if c.name.isascii() and c.name.isdigit()))


def find_version(path: Path) -> Path:
    """Returns `path` if it is a version folder, or else the live version under it."""
    if (path / SAVED_MODEL_FILE).is_file():
        return path
    versions = numbered(path)
    if not versions and (waiting := numbered(path / STAGED)):
        raise FileNotFoundError(
            f"'{path}' has no live version. Promote one, or name '{waiting[max(waiting)]}'."
        )
    if not versions:
        raise FileNotFoundError(
            f"No exported policy at '{path}'. Expected a folder that holds {SAVED_MODEL_FILE}, "
            "or one that holds numbered versions."
        )
    return versions[max(versions)]


def require_base(base: Path) -> None:
    """Raises if the folder is one version, or a part of a base, and so cannot hold others."""
    owner = base.parent.parent if base.parent.name == LABELS else base.parent
    is_part = base.name in (STAGED, WITHDRAWN) or base.parent.name == LABELS
    if is_part and (owner / LEDGER_FILE).exists():
        raise FileExistsError(f"'{base}' is part of a base folder. Name that: '{owner}'.")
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


class Base:
    """A base folder as it is at one moment.

    A server takes the highest number in the folder itself. So a version that must not be live
    lies in a subfolder, and each label has a subfolder with a copy of its version.

    Attributes:
        served: The live version, last, and the lower ones.
        staged: Those that wait to be promoted.
        withdrawn: Those that have been taken out of service.
        copies: For each label, its version, last, and perhaps the one that it had before.
        ledger: Brought up to date with folders that were moved by hand, or by a killed process.
    """

    def __init__(self, root: Path) -> None:
        self.root, self.served = root, numbered(root)
        self.staged, self.withdrawn = numbered(root / STAGED), numbered(root / WITHDRAWN)
        self.copies = label_copies(root)
        self.ledger = ledger = Ledger.read(root)
        unknown = [number for number in self.served if number not in ledger.history]
        order = [x for x in unknown if x <= ledger.highest] + ledger.history
        order += [x for x in unknown if x > ledger.highest]
        kept = self.all()
        ledger.history = [x for x in order if x in kept and x != self.live]
        ledger.history += [self.live] if self.live else []
        copied = [number for copies in self.copies.values() for number in copies]
        ledger.highest = max([ledger.highest, *kept, *copied])
        ledger.scores = {number: x for number, x in ledger.scores.items() if number in kept}
        ledger.rejected = [number for number in ledger.rejected if number in self.staged]

    @property
    def live(self) -> int:
        """The version that a server gives to a plain request, or 0."""
        return max(self.served, default=0)

    @property
    def labels(self) -> dict[str, int]:
        """Each label's version."""
        return {label: max(copies) for label, copies in self.copies.items()}

    def all(self) -> dict[int, Path]:
        """Returns every version's folder, from the oldest."""
        return dict(sorted((self.withdrawn | self.staged | self.served).items()))


def every_version(base: Path) -> dict[int, Path]:
    """Returns what `numbered` does, with the staged and the withdrawn versions."""
    found = numbered(base / WITHDRAWN) | numbered(base / STAGED) | numbered(base)
    return dict(sorted(found.items()))


def label_copies(base: Path) -> dict[str, dict[int, Path]]:
    """Returns the versions in each label's folder. One that is empty has been removed."""
    folders = sorted((base / LABELS).iterdir()) if (base / LABELS).is_dir() else []
    return {x.name: found for x in folders if LABEL.fullmatch(x.name) and (found := numbered(x))}


def held(version: Path) -> AbstractContextManager[bool]:
    """Marks a version as in use, until the block ends or the process is killed."""
    return locked(version / _HELD_PART, shared=True)


def is_held(version: Path) -> bool:
    """Whether any process is inside `held`. Where there are no locks, neither kind can be had."""
    with locked(version / _HELD_PART, wait=False) as is_free:
        if is_free:
            return False
    with locked(version / _HELD_PART, wait=False, shared=True) as has_locks:
        return has_locks


def publish(base: Path, write: Write, admit: Write = bool, stage: bool = False) -> Path:
    """Has `write` fill a hidden folder, then makes that the next version in one rename.

    `admit` may refuse the folder by raising. No other version can appear meanwhile.
    """
    require_base(base)
    with staged(base) as staging:
        fill(staging, write)
        with locked(base):
            admit(staging)
            (parent := base / STAGED if stage else base).mkdir(exist_ok=True)
            while True:
                # The number is spent first, so that nothing can have it twice.
                ledger = Base(base).ledger
                ledger.highest += 1
                ledger.history += [] if stage else [ledger.highest]
                ledger.write(base)
                try:
                    return staging.rename(target := parent / str(ledger.highest))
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
