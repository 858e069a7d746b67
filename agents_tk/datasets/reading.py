"""One way in for every kind of log."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from agents_tk.datasets.columns import MINARI, RECORDING_SUFFIX, Columns, suffix_of
from agents_tk.datasets.dataset import Dataset
from exporters.extras import needing_extra

Names = str | Sequence[str] | None


def read_dataset(
    source: Any,
    *,
    observation: Names = None,
    action: Names = None,
    reward: str | None = None,
    propensity: str | None = None,
    episode: str | None = None,
    terminated: str | None = None,
    truncated: str | None = None,
    action_mask: str | None = None,
    per_arm: Names = None,
    arms: Any = None,
    categorical: Names = None,
    numeric: Names = None,
    missing_reward: float | Literal["drop"] | None = None,
    decimal: Literal[".", ","] | None = None,
) -> Dataset:
    """Reads logged decisions into memory, for `fit`, `estimate`, `compare` or a gate.

    A table needs the `tables` extra, and the names of at least its `observation`, `action` and
    `reward`. A client's log of decisions, a recording and a Minari dataset name their own parts.

    Args:
        source: A CSV, Parquet or JSON Lines file, a DataFrame, a recording, a Minari dataset or
            its id, or a list of sources. A `*` in a path stands for any text.
        observation: The columns that the policy sees. A `*` in a name stands for any text.
        action: The column of what was decided, or a list of them.
        reward: The column of what came of it.
        propensity: The column of the chance that the logged action had. `estimate` needs it.
        episode: The column that rows of one episode share. They must be in their order in time.
            Without this or the next two, each row is an episode.
        terminated: The column that is true where an episode has ended by its own rules. Without
            it, the last row of each does that, unless it is `truncated`.
        truncated: The column that is true where an episode was cut off.
        action_mask: The column that lists the actions that were on offer, as `a|b|c` or a list.
        per_arm: For a bandit, numbers that each row has for each action. In a name such as
            `"price_*"`, the `*` is the action.
        arms: For a bandit, a table with a row for each action: its `action` column, and features.
        categorical: Columns that are categories, though they may look like numbers.
        numeric: Columns that are quantities, though they may look like ids.
        missing_reward: The number that a missing reward stands for, or "drop" to leave out its
            episode. None makes it an error.
        decimal: The decimal mark, if no number in the file shows it.
    """
    options = {key: x for key, x in locals().items() if key not in ("source", "arms")}
    wanted = Columns.of(options)
    listed = source if isinstance(source, list | tuple) else [source]
    given = [_located(x) for pattern in listed for x in _matches(pattern)]
    paths = [x.resolve() for x in given if isinstance(x, Path)]
    if not given or len(set(paths)) < len(paths):
        raise ValueError(f"Give each source once, and at least one. Received: {source!r:.200}")
    name = _name(given[0]) + f" and {len(given) - 1} more" * (len(given) > 1)
    if not any(map(_holds_episodes, given)):
        with needing_extra("tables", "Reading a table"):
            from agents_tk.datasets.from_tables import read_tables
        return read_tables(given, wanted, None if arms is None else _located(arms), name)
    if not all(map(_holds_episodes, given)) or wanted.given() or arms is not None:
        raise ValueError(
            "A recording or a Minari dataset names its own parts, so give no columns and no "
            "table with it."
        )
    from agents_tk.datasets.from_episodes import read_episodes  # It takes seconds.

    return read_episodes(given, name)


def _matches(source: Any) -> list[Any]:
    if not (isinstance(source, str | os.PathLike) and "*" in str(source)):
        return [source]
    parts = os.path.expanduser(source).split("*")
    return sorted(glob.glob("*".join(map(glob.escape, parts)))) or [source]


def _located(source: Any) -> Any:
    """Returns a file as a Path, and Minari's id as text."""
    if isinstance(source, str | os.PathLike):
        if (path := Path(source).expanduser()).is_file():
            return path
        if re.fullmatch(rf"{MINARI}.+|[\w/.-]+-v\d+", str(source)) and not path.exists():
            return str(source)
        found = "is a folder. Give a list of its files" if path.is_dir() else "does not exist"
        raise FileNotFoundError(f"'{source}' {found}.")
    if any(hasattr(source, x) for x in ("iloc", "__arrow_c_stream__", "iterate_episodes")):
        return source
    raise TypeError(
        "A dataset's source is a file, a DataFrame, a Minari dataset or its id, or a list of "
        f"those. Received: {source!r:.80}"
    )


def _holds_episodes(source: Any) -> bool:
    if isinstance(source, Path):
        return suffix_of(source) == RECORDING_SUFFIX
    return isinstance(source, str) or hasattr(source, "iterate_episodes")


def _name(source: Any) -> str:
    """Only a file's own name, since exports travel, and the rest of a path may be private."""
    if isinstance(source, Path | str):
        return source.name if isinstance(source, Path) else source
    return source.id if hasattr(source, "iterate_episodes") else "a DataFrame"
