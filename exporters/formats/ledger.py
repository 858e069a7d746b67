"""What a base folder remembers of its versions. Which is live, only the folders say."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from exporters.formats.staging import remove_scratch, replacing
from exporters.formats.versioned import StoredFormat, reading

FORMAT = StoredFormat("version ledger", 1)
LEDGER_FILE = "versions.json"
_WAY_OUT = (
    "Restore it, or delete it. That loses the gate's scores, the order of promotions, and the "
    "numbers of versions that were deleted."
)


@dataclasses.dataclass
class Ledger:
    """The contents of `versions.json`. Change it only while the base is locked.

    Attributes:
        highest: The highest number that has been given out.
        history: The versions that have been live and were not rolled back, from the earliest.
        scores: By version, the `metric`, `score` and `env` of the last gate that it played in.
        rejected: The staged versions that a gate has stopped.
    """

    highest: int = 0
    history: list[int] = dataclasses.field(default_factory=list)
    scores: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)
    rejected: list[int] = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls, base: Path) -> "Ledger":
        """A base that has none has had its versions in the order of their numbers."""
        if not (path := base / LEDGER_FILE).exists():
            return cls()
        record = FORMAT.read(path, _WAY_OUT)
        with reading(path, _WAY_OUT):
            scores = {
                int(n): {
                    "metric": str(x["metric"]),
                    "score": float(x["score"]),
                    "env": str(x["env"]),
                }
                for n, x in record["scores"].items()
            }
            history, rejected = (list(map(int, record[key])) for key in ("history", "rejected"))
            return cls(int(record["highest"]), history, scores, rejected)

    def write(self, base: Path) -> None:
        """Replaces the file."""
        remove_scratch(base / LEDGER_FILE)
        with replacing(base / LEDGER_FILE) as scratch:
            scratch.write_text(json.dumps(FORMAT.header() | vars(self), indent=2) + "\n")
