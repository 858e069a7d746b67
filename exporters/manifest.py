"""The file that gives an export's format version, and says what made it."""

import contextlib
import datetime
import importlib.metadata
import json
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

FORMAT_VERSION = 1
# Under assets/, which the tools that copy SavedModels keep.
MANIFEST = Path("assets", "export.json")


def write_manifest(folder: Path, record: Mapping[str, Any]) -> None:
    """Writes the manifest into a version folder, with whatever is to be recorded."""
    versions = {"python": platform.python_version(), "tensorflow": tf.__version__}
    for name in ("agents-tk", "gymnasium", "keras", "numpy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    manifest = {
        **record,
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": versions,
        "format_version": FORMAT_VERSION,
    }
    (folder / MANIFEST).parent.mkdir(exist_ok=True)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2, default=_plain) + "\n")


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"`record` must hold numbers, strings, lists or dicts. Received: {value!r}")
    return value.tolist()


def read_manifest(folder: Path) -> dict[str, Any]:
    """Returns the manifest, which TF-Agents' exports lack. Refuses a format that is too new."""
    path = folder / MANIFEST
    if not path.exists():
        return {}
    try:
        manifest = json.loads(path.read_bytes())
        version = int(manifest["format_version"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"'{path}' is damaged ({error}). Export the policy again.") from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"'{folder}' has export format {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade agents-tk."
        )
    return manifest
