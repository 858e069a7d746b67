"""Reading stored formats: refusing a newer version, and naming a damaged file."""

import contextlib
import hashlib
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

VERSION_KEY = "format_version"
# What comes of text that is not JSON, or of JSON with other contents than a reader expects.
DAMAGE = AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError

Source = str | os.PathLike[str]


class NewerFormat(ValueError):
    """A file may be whole, but this release cannot read it."""


class StoredFormat(NamedTuple):
    """A kind of file as messages name it, and the version that this release writes."""

    name: str
    version: int

    def header(self) -> dict[str, Any]:
        """Returns what a record of this format must hold."""
        return {VERSION_KEY: self.version}

    def checked(self, record: dict[str, Any], source: Source | None = None) -> dict[str, Any]:
        """Returns a record, unless its version is newer. `source` is where it has come from."""
        if (version := int(record[VERSION_KEY])) > self.version:
            raise self.refusal(version, source)
        return record

    def read(self, path: Path, way_out: str) -> dict[str, Any]:
        """Returns the checked record in a JSON file."""
        with reading(path, way_out):
            return self.checked(json.loads(path.read_bytes()), path)

    def refusal(self, version: object, source: Source | None) -> NewerFormat:
        """Returns the error for a version that is not known."""
        subject = f"'{source}'" if source else "The file"
        return NewerFormat(
            f"{subject} has {self.name} format {version!r}, and this release reads up to "
            f"{self.version}. Upgrade agents-tk."
        )


def damaged(path: Source, cause: BaseException, way_out: str) -> ValueError:
    """Returns the error for a file that cannot be understood."""
    text = f"missing: {cause}" if isinstance(cause, KeyError) else str(cause).rstrip(".")
    return ValueError(f"'{path}' is damaged ({text[:200] or type(cause).__name__}). {way_out}")


@contextlib.contextmanager
def reading(path: Source, way_out: str, signs: Any = DAMAGE) -> Iterator[None]:
    """Blames the file for the errors in `signs`. A damaged archive can raise any `Exception`."""
    try:
        yield
    except (MemoryError, NewerFormat):
        raise
    except signs as error:
        raise damaged(path, error, way_out) from error


def require_intact(archive: zipfile.ZipFile | None) -> None:
    """Tests an archive's checksums, which a reader of only some parts never comes to."""
    if part := archive and archive.testzip():
        raise ValueError(f"{part} does not match its checksum")


def checksum(path: Path) -> str:
    """Returns a file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
