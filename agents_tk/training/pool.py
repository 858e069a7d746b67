"""Frozen opponents, and how each learner has fared against them."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

FORMAT_VERSION = 1
FIRST_RATING = 1000.0
# The games after which an older result counts for about a third, since learners change.
MEMORY_GAMES = 500


@dataclasses.dataclass
class Snapshot:
    """A policy's weights, and its rating when they were frozen."""

    name: str
    weights: list[np.ndarray]
    rating: float = FIRST_RATING


@dataclasses.dataclass
class Standing:
    """A learner's rating, and its win rate against each opponent by name. A draw is half a win."""

    rating: float = FIRST_RATING
    win_rates: dict[str, float] = dataclasses.field(default_factory=dict)
    frozen_at: int = 0

    def add(self, opponent: Snapshot, wins: float, draws: float, losses: float) -> None:
        """Takes in the results against one opponent."""
        if games := wins + draws + losses:
            score, share = (wins + draws / 2) / games, 1 - np.exp(-games / MEMORY_GAMES)
            before = self.win_rates.get(opponent.name, score)
            self.win_rates[opponent.name] = float(before + share * (score - before))
            expected = 1 / (1 + 10 ** ((opponent.rating - self.rating) / 400))
            # Elo's rule, with a step that levels off where many games come at once.
            self.rating += float(400 * share * (score - expected))

    def chances(self, opponents: Sequence[Snapshot], exponent: float, floor: float) -> np.ndarray:
        """Prioritised fictitious self-play (Vinyals et al. 2019). Unplayed counts as 0.5."""
        win_rates = np.array([self.win_rates.get(opponent.name, 0.5) for opponent in opponents])
        weights = np.maximum((1 - win_rates) ** exponent, floor)
        return weights / weights.sum()


@dataclasses.dataclass
class Pool:
    """Snapshots from the oldest, and standings by the names of the learners."""

    snapshots: list[Snapshot] = dataclasses.field(default_factory=list)
    standings: dict[str, Standing] = dataclasses.field(default_factory=dict)

    def remove(self, index: int) -> None:
        """Forgets a snapshot."""
        name = self.snapshots.pop(index).name
        for standing in self.standings.values():
            standing.win_rates.pop(name, None)

    def save(self, path: Path) -> None:
        """Writes a `.npz` file."""
        head = {
            "format_version": FORMAT_VERSION,
            "snapshots": [(x.name, x.rating, len(x.weights)) for x in self.snapshots],
            "standings": {name: dataclasses.asdict(x) for name, x in self.standings.items()},
        }
        np.savez(path, np.array(json.dumps(head)), *(w for x in self.snapshots for w in x.weights))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Undoes `save`."""
        with np.load(path, allow_pickle=False) as file:
            arrays = iter([file[f"arr_{index}"] for index in range(len(file.files))])
        if (head := json.loads(str(next(arrays))))["format_version"] > FORMAT_VERSION:
            raise ValueError(f"'{path}' has a newer format of pool. Upgrade agents-tk.")
        snapshots = [
            Snapshot(name, [next(arrays) for _ in range(count)], rating)
            for name, rating, count in head["snapshots"]
        ]
        return cls(snapshots, {name: Standing(**x) for name, x in head["standings"].items()})
