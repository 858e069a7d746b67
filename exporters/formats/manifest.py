"""The file that gives an export's format version and checksums, and says what made it."""

import contextlib
import datetime
import hashlib
import importlib.metadata
import json
import platform
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exporters.formats import POLICY_SPECS_PBTXT
from exporters.formats.versioned import VERSION_KEY, StoredFormat, checksum, reading

FORMAT = StoredFormat("export", 2)
# Under assets/, which the tools that copy SavedModels keep.
MANIFEST = Path("assets", "export.json")
CHECKSUMS = "sha256"
METADATA = "metadata"
# The last of training's figures, by name.
LOGGED = "logged"
# What the spec file has no place for.
CHOICES, MAY_BE_MISSING = "choices", "may_be_missing"
_MOST_METADATA = 2**16
# Warm-up requests, which users may replace with their own.
EXTRA_ASSETS = "assets.extra"
_UNCHECKED = EXTRA_ASSETS, "fingerprint.pb"


def write_manifest(folder: Path, record: Mapping[str, Any]) -> None:
    """Writes the manifest into a version folder that is otherwise whole."""
    import tensorflow as tf  # Here, so that rolling back need not wait for it.

    versions = {"python": platform.python_version(), "tensorflow": tf.__version__}
    for name in ("agents-tk", "gymnasium", "keras", "numpy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    files = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]
    files = [file for file in files if file.parts[0] not in _UNCHECKED]
    manifest = {
        **record,
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": versions,
        **FORMAT.header(),
        CHECKSUMS: {file.as_posix(): _checksum(folder / file) for file in files},
    }
    (folder / MANIFEST).parent.mkdir(exist_ok=True)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2, default=_plain) + "\n")


def metadata_record(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the user's own values as a part of the manifest, or raises if they cannot be."""
    if metadata is None:
        return {}
    try:
        if not all(isinstance(key, str) for key in metadata.keys()):  # noqa: SIM118
            raise TypeError
        text = json.dumps(dict(metadata), default=_plain, allow_nan=False)
    except (AttributeError, RecursionError, TypeError, ValueError):
        raise ValueError(
            "`metadata` must be a dict from text to text, finite numbers, lists or dicts. "
            f"Received: {reprlib.repr(metadata)}"
        ) from None
    if len(text) > _MOST_METADATA:
        raise ValueError(f"`metadata` has {len(text)} bytes as JSON. Keep it to {_MOST_METADATA}.")
    return {METADATA: json.loads(text)} if metadata else {}


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"`record` must hold numbers, strings, lists or dicts. Received: {value!r}")
    return value.tolist()


def read_manifest(folder: Path) -> dict[str, Any]:
    """Returns the manifest, which TF-Agents' exports lack. Refuses a format that is too new."""
    path = folder / MANIFEST
    if not path.exists():
        return {}
    with reading(path, "Export the policy again."):
        manifest = FORMAT.checked(json.loads(path.read_bytes()), folder)
        if int(manifest[VERSION_KEY]) > 1 and not isinstance(manifest[CHECKSUMS], dict):
            raise TypeError("it lists no checksums")
    return manifest


def require_unchanged(folder: Path) -> None:
    """Raises unless the version's files are those that were written and verified."""
    # TF-Agents' `materialize_saved_model` joins a policy to a later checkpoint, and leaves out
    # both of these. The checkpoint's own checksums still guard those weights.
    has_own_weights = any((folder / name).exists() for name in _UNCHECKED)
    for name, expected in read_manifest(folder).get(CHECKSUMS, {}).items():
        if name.startswith("variables/") and not has_own_weights:
            continue
        if ".." in Path(name).parts or Path(name).is_absolute() or not (folder / name).is_file():
            raise ValueError(f"'{folder}' is not a whole exported policy: no {name}.")
        if _checksum(folder / name) != expected:
            raise ValueError(
                f"'{folder}' is damaged: {name} has changed since it was exported. "
                "Copy the version again, or export the policy again."
            )


def _checksum(path: Path) -> str:
    if path.name == POLICY_SPECS_PBTXT:  # Git may give a text file other line ends.
        return hashlib.sha256(path.read_text("utf-8-sig", "replace").encode()).hexdigest()
    return checksum(path)
