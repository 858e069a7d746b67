"""What an agent saves besides its weights, so that each call of `fit` continues the one before."""

import collections
import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from agents_tk.collectors.selfplay.pool import Pool
from agents_tk.collectors.totals import Totals
from agents_tk.core.types import Logs, Tensor
from agents_tk.envs.figures import SUCCESS_RATE, InfoKeys
from agents_tk.envs.options import EnvRecord
from agents_tk.envs.source import EnvSource
from agents_tk.envs.wrapping.unwrapping import time_limit

POSITION_FILE, POOL_FILE = "position.npz", "pool.npz"
RECENT_EPISODES = 100


class Episodes(NamedTuple):
    """Sums over the episodes of one execution."""

    episodes: float
    returns: float
    lengths: float
    figures: Mapping[str, Sequence[float]] = {}  # The sum and the count of each.


class RecentEpisodes:
    """Averages the fewest latest executions that hold `RECENT_EPISODES` episodes."""

    def __init__(self) -> None:
        self.totals: collections.deque[Episodes] = collections.deque()

    def add(self, totals: Totals, keys: InfoKeys, figures: Sequence[Sequence[float]]) -> None:
        """Takes in the episodes of one execution, with any sums and counts of their figures."""
        if not totals.episodes:
            return
        columns = zip(_stored_names(keys), zip(*figures, strict=True), strict=False)
        found = {name: column for name, column in columns if column[1]}
        # An env may report success alone, and say nothing of a failure.
        if SUCCESS_RATE in found or (self.totals and SUCCESS_RATE in self.totals[-1].figures):
            found[SUCCESS_RATE] = found.get(SUCCESS_RATE, (0.0,))[0], totals.episodes
        self.totals.append(Episodes(*totals, found))
        count = sum(earlier.episodes for earlier in self.totals)
        while count - self.totals[0].episodes >= RECENT_EPISODES:
            count -= self.totals.popleft().episodes

    def logs(self, keys: InfoKeys) -> Logs:
        """Before the first episode ends, the return is -inf: a NaN would break Keras's monitors."""
        if not self.totals:
            return {"episode_return": -math.inf, "episode_length": 0.0}
        *sums, figures = zip(*self.totals, strict=True)
        episodes, returns, lengths = map(sum, sums)
        logs = {"episode_return": returns / episodes, "episode_length": lengths / episodes}
        for name, stored in zip(keys.names, _stored_names(keys), strict=True):
            if found := [x[stored] for x in figures if stored in x]:
                total, count = map(sum, zip(*found, strict=True))
                logs[name] = total / (episodes if name == SUCCESS_RATE else count)
        return logs

    def reported(self, keys: InfoKeys) -> set[str]:
        """Returns the keys that these episodes have been followed for."""
        pairs = zip(keys.keys, _stored_names(keys), strict=False)
        return {key for key, name in pairs if any(name in x.figures for x in self.totals)}


def _stored_names(keys: InfoKeys) -> list[str]:
    """A later call may sum up the same key in another way."""
    return [*(f"{how} of {key}" for key, how in keys.given.items()), SUCCESS_RATE]


@dataclasses.dataclass
class UpdateLogs:
    """The learner's figures. An epoch with no update yet shows those of the last that had any.

    Before the first update there are none.
    """

    mean: Logs = dataclasses.field(default_factory=dict)
    last: Logs = dataclasses.field(default_factory=dict)
    sums: Logs = dataclasses.field(default_factory=dict)
    updates: int = 0

    def begin_epoch(self) -> None:
        """Starts new means."""
        self.sums, self.updates = {}, 0

    def add(self, updates: int, sums: Logs, last: Logs, metrics: Logs) -> None:
        """Takes an execution's updates, their summed logs, and those of its last iteration.

        `metrics` are the results of Keras's, which keep their own means.
        """
        self.updates += updates
        self.sums = {name: self.sums.get(name, 0.0) + sums[name] for name in sums}
        self.mean = {name: total / self.updates for name, total in self.sums.items()} | metrics
        self.last = last | metrics


@dataclasses.dataclass
class TrainState:
    """Plain data, so that Keras counts none of this among the weights.

    Attributes:
        env: The one that it last trained on, or was made for.
        epochs: How many have ended, in all calls.
        first_epoch: The number of the first epoch of the latest call.
        num_envs: The latest number of envs that the env did not dictate.
        changed: The first value of each setting that has been changed since the agent was made.
        pool: Its opponents in self-play.
        position: The leaves of the `Position` at which the envs stand. With none, they restart.
        fingerprint: That of the compiled env that they are from. With none, they are not saved.
    """

    env: EnvRecord = dataclasses.field(default_factory=EnvRecord)
    epochs: int = 0
    first_epoch: int = 0
    num_envs: int | None = None
    changed: dict[str, Any] = dataclasses.field(default_factory=dict)
    episodes: RecentEpisodes = dataclasses.field(default_factory=RecentEpisodes)
    update_logs: UpdateLogs = dataclasses.field(default_factory=UpdateLogs)
    pool: Pool = dataclasses.field(default_factory=Pool)
    position: list[Tensor] = dataclasses.field(default_factory=list)
    fingerprint: str = ""

    def note_env(self, source: EnvSource, is_learnt: bool = True) -> None:
        """Records the env that the agent is for. An instance may show that it has the options."""
        if source.is_logged:
            self.env = self.env.with_dataset(source.env, is_learnt)
            return
        known, record = self.env.options, source.record
        if known and not record.options and not isinstance(source.given, str | type):
            spec = getattr(source.env, "spec", None)
            shown = getattr(spec, "kwargs", {}) | {"max_episode_steps": time_limit(source.env)}
            if source.name == self.env.name and all(shown.get(k) == x for k, x in known.items()):
                return
            warnings.warn(
                f"This env was not made with the agent's `env_options`, {dict(known)}. They are "
                "dropped, and `evaluate` and exports will not use them.",
                stacklevel=2,
            )
        self.env = record._replace(data=self.env.data)

    def save(self, folder: Path) -> None:
        """Writes the position and the pool, if there are any."""
        if self.pool.snapshots:
            self.pool.save(folder / POOL_FILE)
        if self.position and self.fingerprint:
            np.savez(folder / POSITION_FILE, np.array(self.fingerprint), *self.position)

    def load(self, folder: Path) -> None:
        """Reads what `save` wrote."""
        self.position = []
        self.pool = Pool.load(folder / POOL_FILE) if (folder / POOL_FILE).exists() else Pool()
        if (folder / POSITION_FILE).exists():
            with np.load(folder / POSITION_FILE, allow_pickle=False) as file:
                fingerprint, *self.position = (file[f"arr_{i}"] for i in range(len(file.files)))
            self.fingerprint = str(fingerprint)

    def log_state(self) -> dict[str, Any]:
        """Returns what the next logs depend on, as plain values."""
        updates = dataclasses.asdict(self.update_logs)
        return {"episodes": list(self.episodes.totals), "updates": updates}

    def set_log_state(self, state: dict[str, Any]) -> None:
        """Undoes `log_state`."""
        self.episodes = RecentEpisodes()
        self.episodes.totals.extend(Episodes(*row) for row in state["episodes"])
        self.update_logs = UpdateLogs(**state["updates"] or {})
