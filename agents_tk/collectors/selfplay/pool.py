"""Frozen opponents, and how each learner has fared against them."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from exporters.formats.versioned import StoredFormat

FORMAT = StoredFormat("pool", 1)
FIRST_RATING = 1000.0
# A win rate begins as a few even games, and stands for only so many, since learners change.
PRIOR_GAMES, MEMORY_GAMES = 2, 500


@dataclasses.dataclass
class Snapshot:
    """A policy's weights, and its rating when they were frozen."""

    name: str
    weights: list[np.ndarray]
    rating: float = FIRST_RATING


@dataclasses.dataclass
class Standing:
    """A learner's rating, and its win rate against each opponent by name. A draw is half a win.

    Attributes:
        games: How many each win rate stands for.
        period: The number of the period for which its present opponents were drawn.
        seats: The name and the rating of each of those.
        results: Its wins, draws and losses against each in this period.
    """

    rating: float = FIRST_RATING
    win_rates: dict[str, float] = dataclasses.field(default_factory=dict)
    games: dict[str, float] = dataclasses.field(default_factory=dict)
    frozen_at: int = 0
    period: int = -1
    seats: list[list[Any]] = dataclasses.field(default_factory=list)
    results: list[list[float]] = dataclasses.field(default_factory=list)

    def settle(self) -> None:
        """Ends the period, and takes its results into the win rates and the rating."""
        for (name, rating), (wins, draws, losses) in zip(self.seats, self.results, strict=True):
            if games := wins + draws + losses:
                score, earlier = (wins + draws / 2) / games, self.games.get(name, PRIOR_GAMES)
                total = earlier * self.win_rates.get(name, 0.5) + games * score
                self.win_rates[name] = total / (earlier + games)
                self.games[name] = min(earlier + games, MEMORY_GAMES)
                # Elo's rule, with a step that levels off where many games come at once.
                expected = 1 / (1 + 10 ** ((rating - self.rating) / 400))
                self.rating += 400 * games / (games + MEMORY_GAMES) * (score - expected)
        self.period, self.seats, self.results = -1, [], []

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
            standing.games.pop(name, None)

    def save(self, path: Path) -> None:
        """Writes a `.npz` file."""
        head = {
            **FORMAT.header(),
            "snapshots": [(x.name, x.rating, len(x.weights)) for x in self.snapshots],
            "standings": {name: dataclasses.asdict(x) for name, x in self.standings.items()},
        }
        np.savez(path, np.array(json.dumps(head)), *(w for x in self.snapshots for w in x.weights))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Undoes `save`."""
        with np.load(path, allow_pickle=False) as file:
            arrays = iter([file[f"arr_{index}"] for index in range(len(file.files))])
        head = FORMAT.checked(json.loads(str(next(arrays))), path)
        snapshots = [
            Snapshot(name, [next(arrays) for _ in range(count)], rating)
            for name, rating, count in head["snapshots"]
        ]
        return cls(snapshots, {name: Standing(**x) for name, x in head["standings"].items()})
