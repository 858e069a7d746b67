"""The file that gives an export's format version."""

import json
from pathlib import Path

FORMAT_VERSION = 1
# Under assets/, which the tools that copy SavedModels keep.
MANIFEST = Path("assets", "export.json")


def write_manifest(folder: Path) -> None:
    """Writes the manifest into a version folder."""
    (folder / MANIFEST).parent.mkdir(exist_ok=True)
    (folder / MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION}) + "\n")


def check_manifest(folder: Path) -> None:
    """Refuses a version folder whose format this release does not know."""
    path = folder / MANIFEST
    try:
        version = int(json.loads(path.read_bytes())["format_version"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"'{path}' is damaged ({error}). Export the policy again.") from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"'{folder}' has export format {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade agents-tk."
        )
