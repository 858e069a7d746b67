"""What a base folder holds."""

import contextlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from exporters.formats.manifest import LOGGED, METADATA, read_manifest
from exporters.formats.models_config import MODELS_FILE, ConfigFile
from exporters.formats.staging import FolderName, locked
from exporters.formats.versioned import DAMAGE
from exporters.formats.versions import Base
from exporters.shipping.changes import existing_base

_ORIGIN = "agent", "env", "env_steps", "seed", "source", "exported_by", "created"


class Version(NamedTuple):
    """One version.

    Attributes:
        state: "live", "previous" (where a rollback goes), "replaced", "staged", "rejected" (by a
            gate) or "withdrawn".
        score: The `metric` and the `score`, with the `env` if a gate has measured it, and without
            if training has. Empty if neither has.
        origin: What its manifest says of the agent and the run.
        metadata: What the user has given to the export.
    """

    number: int
    state: str
    labels: tuple[str, ...]
    score: dict[str, Any]
    origin: dict[str, Any]
    metadata: dict[str, Any]
    path: Path


def list_versions(base: FolderName) -> list[Version]:
    """Returns every version in a base folder, from the oldest."""
    with locked(root := existing_base(base)):
        state = Base(root)
        labels = state.labels | ConfigFile(root / MODELS_FILE).own_labels
        found = []
        for number, folder in state.all().items():
            score, origin, metadata = {}, {}, {}
            # A damaged version is listed too. It is refused when it is to be served.
            with contextlib.suppress(OSError, *DAMAGE):
                manifest = read_manifest(folder)
                origin = {key: manifest[key] for key in _ORIGIN if manifest.get(key) is not None}
                score, metadata = _trained_score(manifest), dict(manifest.get(METADATA, {}))
            names = tuple(label for label in labels if labels[label] == number)
            score = state.ledger.scores.get(number, score)
            found.append(
                Version(number, _state(state, number), names, score, origin, metadata, folder)
            )
        return found


def _state(base: Base, number: int) -> str:
    if number == base.live:
        return "live"
    if number in base.ledger.history[-2:-1]:
        return "previous"
    if number in base.staged:
        return "rejected" if number in base.ledger.rejected else "staged"
    return "replaced" if number in base.served else "withdrawn"


def _trained_score(manifest: dict[str, Any]) -> dict[str, Any]:
    monitor = re.search("monitor='(.*)'", manifest.get("exported_by", ""))
    figures = {monitor[1]: manifest[monitor[1]]} if monitor else manifest.get(LOGGED, {})
    return next(({"metric": name, "score": float(x)} for name, x in figures.items()), {})
