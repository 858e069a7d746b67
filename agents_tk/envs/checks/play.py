"""Playing a batch of envs at random, and keeping count of what it shows."""

import collections
import itertools
import math
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.core.types import Outcome, TimeStep
from agents_tk.envs import figures
from agents_tk.envs.batches import infos
from agents_tk.envs.batches.batch import EnvBatch
from agents_tk.envs.checks.report import EnvReport, Figures
from agents_tk.envs.figures import InfoKeys
from agents_tk.envs.trial import random_action
from exporters.formats.arrays import MASK_KEY


def random_steps(
    batch: EnvBatch, seed: int, action_seed: int
) -> Iterator[tuple[TimeStep, Outcome, float]]:
    """Resets, and yields each step, where a legal action has led, and the seconds that took."""
    generator, step = np.random.default_rng(action_seed), batch.reset(seed)
    while True:
        action, start = random_action(batch.spec, step, generator), time.perf_counter()
        outcome = batch.step(action)
        yield step, outcome, time.perf_counter() - start
        step = outcome.following_step


def replay(batch: EnvBatch, seed: int, action_seed: int, steps: int) -> list[list[np.ndarray]]:
    """Returns each step's observations, the env's own rewards and its flags."""
    return [
        [*tf.nest.flatten((step.observation, x.next_step.observation)), x.counted_reward, *x[1:3]]
        for step, x, _ in itertools.islice(random_steps(batch, seed, action_seed), steps)
    ]


class Tally:
    """What the steps so far have shown. Rows that a vector env has spent on a reset do not count.

    Attributes:
        low: The least value of each element, for each leaf of the observation.
        high: The greatest.
        is_binary: Whether each leaf has held only zeros and ones.
        ever_legal: Which choices a mask has ever allowed.
        starts: For each env, a checksum of the first observation of each episode.
        seamless: How many episodes have ended on the observation that the next began with.
    """

    def __init__(self, num_envs: int) -> None:
        self.num_envs, self.ever_legal, self.seamless = num_envs, np.zeros(1, bool), 0
        self.low: list[np.ndarray] = []
        self.high: list[np.ndarray] = []
        self.is_binary: list[bool] = []
        self.starts: list[list[int]] = [[] for _ in range(num_envs)]
        self.rewards: list[float] = []
        self.lengths: list[float] = []
        self.returns: list[float] = []
        self.legal: list[int] = []
        self.terminated = 0
        self._seconds: list[float] = []
        self._running = np.zeros((2, num_envs))
        self._endings: dict[int, int] = {}

    def add(self, step: TimeStep, outcome: Outcome, seconds: float) -> None:
        """Takes what `random_steps` yields."""
        valid, ended = outcome.valid, outcome.terminated | outcome.truncated
        self._seconds.append(seconds)
        if not valid.any():
            return
        self._widen(step, outcome.next_step, valid)
        self.rewards += outcome.reward[valid].tolist()
        if isinstance(mask := step.action_mask, np.ndarray):
            self.legal += mask[valid].sum(axis=1).tolist()
            self.ever_legal = self.ever_legal | mask[valid].any(axis=0)
        for env in np.flatnonzero(valid & (self._running[0] == 0)).tolist():
            self.starts[env].append(start := _checksum(step, env))
            self.seamless += self._endings.get(env) == start
        self._running += valid, valid * outcome.counted_reward
        for env in np.flatnonzero(ended).tolist():
            self._endings[env] = _checksum(outcome.next_step, env)
        self.lengths += self._running[0, ended].tolist()
        self.returns += self._running[1, ended].tolist()
        self.terminated += int(outcome.terminated.sum())
        self._running[:, ended] = 0

    def write(self, report: EnvReport) -> None:
        """Fills in the figures."""
        report.num_envs, report.steps = self.num_envs, len(self.rewards)
        if seconds := self._seconds[1:]:  # The first step may have compiled the env.
            report.steps_per_second = len(seconds) * self.num_envs / sum(seconds)
        truncated = len(self.lengths) - self.terminated
        report.episodes = {"terminated": self.terminated, "truncated": truncated}
        report.reward, report.legal_choices = summarize(self.rewards), summarize(self.legal)
        report.episode_length, report.episode_return = map(summarize, (self.lengths, self.returns))

    def _widen(self, step: TimeStep, next_step: TimeStep, valid: np.ndarray) -> None:
        pairs = zip(*(tf.nest.flatten(x.observation) for x in (step, next_step)), strict=True)
        for place, (before, after) in enumerate(pairs):
            rows = np.concatenate([before[valid], after[valid]])
            if place == len(self.low):
                self.low, self.high = [*self.low, rows[0]], [*self.high, rows[0]]
                self.is_binary.append(True)
            self.low[place] = np.minimum(self.low[place], rows.min(axis=0))
            self.high[place] = np.maximum(self.high[place], rows.max(axis=0))
            self.is_binary[place] = self.is_binary[place] and bool(np.all(rows == (rows != 0)))


class InfoSurvey(infos.FigureTracker):
    """Takes the place of a batch's tracker, and keeps every number that an `info` has.

    Args:
        keys: The columns of a compiled env. Envs in Python show all their keys.
    """

    def __init__(self, keys: InfoKeys | None, num_envs: int) -> None:
        # A batch hands over the infos of every step only if there is a key to follow.
        super().__init__(keys or InfoKeys({figures.SUCCESS_KEY: "last"}), num_envs)
        self._values: dict[str, list[float]] = collections.defaultdict(list)

    def add(self, infos: Sequence[Any]) -> None:
        for info in infos:
            for key in _paths(info):
                self._keep(key, figures.look_up(info, key))

    def end(self, env: int, info: Any) -> None:
        """`add` has seen this one."""

    def add_vector(self, info: Any, valid: np.ndarray, ended: np.ndarray) -> None:
        for env in np.flatnonzero(valid).tolist():
            if infos.ROWS_KEY in info:
                self.add([info[infos.ROWS_KEY][env]])
                continue
            own = info.get("final_info", info) if ended[env] else info
            for key in _paths(own):
                holder, name = figures.locate(own, key)
                self._keep(key, infos.row(holder, name, env))

    def add_columns(self, values: np.ndarray, ended: np.ndarray) -> None:
        for key, column in zip(self.keys.keys, values.T, strict=False):
            self._values[key] += column.tolist()

    def summary(self) -> dict[str, Figures]:
        """Returns the figures of each key that has had a finite number."""
        finite = {key: list(filter(math.isfinite, x)) for key, x in sorted(self._values.items())}
        return {
            key: found | {"count": len(x)} for key, x in finite.items() if (found := summarize(x))
        }

    def _keep(self, key: str, value: Any) -> None:
        is_number = isinstance(value, int | float | np.generic | np.ndarray)
        if is_number and (array := np.asarray(value)).size == 1 and array.dtype.kind in "biuf":
            self._values[key].append(float(array.item()))


def summarize(values: Sequence[float]) -> Figures | None:
    """Returns the mean, the standard deviation and the range, if there are any values."""
    functions: dict[str, Any] = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}
    return {name: float(f(values)) for name, f in functions.items()} if values else None


def _paths(info: Any) -> list[str]:
    return [key for key in figures.paths_in(info) if key.partition("/")[0] != MASK_KEY]


def _checksum(step: TimeStep, env: int) -> int:
    return zlib.crc32(b"".join(x[env].tobytes() for x in tf.nest.flatten(step.observation)))
