"""Opening the dataset that a command names."""

import functools
import json
from collections.abc import Iterable, Mapping
from typing import Any

from agents_tk.datasets.columns import JSON_SUFFIXES, MINARI, RECORDING_SUFFIX, Columns, suffix_of

HELD_OUT = 0.2


def holds_episodes(name: str, columns: Mapping[str, Any]) -> bool:
    """Whether a dataset is of episodes. Only a client's log has to be read to tell."""
    if not _is_table(name) or columns.keys() & {"episode", "terminated", "truncated"}:
        return True
    return suffix_of(name) in JSON_SUFFIXES and open_dataset(name, columns).has_episodes


def _is_table(name: str) -> bool:
    return not (name.startswith(MINARI) or suffix_of(name) == RECORDING_SUFFIX)


def open_dataset(name: str, columns: Mapping[str, Any], policies: Iterable[Any] = ()) -> Any:
    """Returns the `Dataset`. By default a table has the columns that the policies learnt from."""
    known: dict[str, Any] = {}
    for policy in policies if _is_table(name) else ():
        for key, value in (
            getattr(policy, "env_notes", {}).get("env_data", {}).get("columns", {}).items()
        ):
            before = known.setdefault(key, value)
            if key in ("observation", "categorical", "numeric", "per_arm"):
                known[key] = list(dict.fromkeys([*before, *value]))
            elif before != value and key not in columns:
                raise ValueError(
                    f"The policies have learnt from different columns for `{key}`, {before!r} and "
                    f"{value!r}. Say which to read, in a file for --config."
                )
    # An export may be anyone's, so it names no further file to read.
    known.pop("arms", None)
    if "observation" in columns:  # What was said of the policy's columns may not be of these.
        known = {key: x for key, x in known.items() if key not in ("categorical", "numeric")}
    return _read(name, json.dumps(Columns.of(known | dict(columns), is_typed=True).given()))


@functools.lru_cache(maxsize=1)
def _read(name: str, columns: str) -> Any:
    """A command may ask twice: for the size of its run, and then for the run."""
    from agents_tk.datasets.reading import read_dataset

    return read_dataset(name, **json.loads(columns))
