"""Playing several policies on the same episodes, and saying which is better."""

import contextlib
import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from agents_tk.analysis.episodes import EpisodePlayer
from agents_tk.analysis.pairing import same_episodes
from agents_tk.core.intervals import CONFIDENCE, mean_interval
from agents_tk.core.rules import COMPARED_EPISODES, MODE, SEED, suggestion
from agents_tk.core.wording import interval, number, table
from agents_tk.envs.figures import SUCCESS_RATE, InfoKeys
from agents_tk.envs.options import EnvRecord, Options, with_options
from agents_tk.envs.source import EnvLike
from agents_tk.training import baselines
from agents_tk.training.evaluation import Evaluator, Figures, summary

DEFAULT_EPISODES = 100
_ANY_ENVS = "episode_return", "episode_length", "win_rate", "draw_rate", "loss_rate"
# Two forms of one policy may differ in the last bits of a float, and always in one direction.
_ROUNDING = 1e-5


class Difference(NamedTuple):
    """By how much one policy's figure is above another's on the same episodes."""

    mean: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare` has found. Printing it gives a table and the verdicts.

    Attributes:
        metric: The figure that the policies are judged by.
        mode: Whether its "max" or its "min" is best.
        per_episode: For each policy, an array of each figure.
    """

    metric: str
    mode: str
    per_episode: dict[str, Figures]

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        """For each policy, from the best to the worst, what `evaluate` would return."""
        scores = {name: summary(figures) for name, figures in self.per_episode.items()}
        sign = -1 if self.mode == "max" else 1
        return dict(
            sorted(
                scores.items(), key=lambda x: np.nan_to_num(sign * x[1][self.metric], nan=np.inf)
            )
        )

    @property
    def winner(self) -> str | None:
        """The policy that is better than every other, or None if the episodes cannot tell."""
        best, *others = self.scores
        return best if all(self.better(best, other) == best for other in others) else None

    def difference(self, one: str, other: str) -> Difference:
        """Returns `one` less `other`. The intervals of all pairs hold together 95% of the time."""
        for name in {one, other} - self.per_episode.keys():
            raise ValueError(f"No policy is called {name!r}. They are {list(self.per_episode)}.")
        gaps = self.per_episode[one][self.metric] - self.per_episode[other][self.metric]
        gaps, pairs = gaps[~np.isnan(gaps)], math.comb(len(self.per_episode), 2)
        mean = float(gaps.mean()) if len(gaps) else math.nan
        return Difference(mean, *mean_interval(gaps, 1 - (1 - CONFIDENCE) / pairs))

    def better(self, one: str, other: str) -> str | None:
        """Returns the better of two, or None if their interval holds 0."""
        _, low, high = self.difference(one, other)
        least = _ROUNDING * np.nan_to_num(np.abs(self.per_episode[one][self.metric])).mean()
        if not (low > least or high < -least):
            return None
        return one if (low > 0) == (self.mode == "max") else other

    def rows(self) -> list[list[str]]:
        """Returns the table of means, with its heading first."""
        scores = self.scores
        names = list(next(iter(self.per_episode.values())))[1:]
        rows = [["policy", "mean return", "95% interval", *names]]
        for policy, x in scores.items():
            bounds = interval(x["episode_return_low"], x["episode_return_high"])
            rest = (number(x[name]) for name in names)
            rows.append([policy, number(x["episode_return"]), bounds, *rest])
        return rows

    def heading(self) -> str:
        """Returns what the verdicts rest on."""
        count = len(next(iter(self.per_episode.values()))[self.metric])
        return f"By {self.metric}, on the same {count} episodes, with paired 95% intervals:"

    def verdicts(self) -> list[str]:
        """Returns a sentence for each pair, or among many for the best and each other."""
        pairs = list(itertools.combinations(names := self.scores, 2))
        return [self.verdict(*x) for x in (pairs if len(names) < 5 else pairs[: len(names) - 1])]

    def verdict(self, one: str, other: str) -> str:
        """Says which of two is better, or that the episodes cannot tell."""
        if (better := self.better(one, other)) == other:
            one, other = other, one
        mean, low, high = self.difference(one, other)
        if low == high == 0:
            return f"{one} and {other} score the same in every episode."
        gap = f"{number(mean, '+')} ({interval(low, high)})"
        both = ~np.isnan(self.per_episode[one][self.metric] - self.per_episode[other][self.metric])
        if not both.all():
            gap += f", in the {both.sum()} episodes in which both have that figure"
        if better is not None:
            return f"{one} is better than {other}: {gap}."
        return f"Cannot tell {one} from {other}: {gap}. More episodes would narrow that."

    def __str__(self) -> str:
        return "\n".join([table(self.rows()), "", self.heading(), *self.verdicts()])


def compare(
    policies: Mapping[str, Any],
    env: EnvLike,
    *,
    episodes: int = DEFAULT_EPISODES,
    metric: str = "episode_return",
    mode: str = "max",
    greedy: bool = True,
    seed: int = 0,
    env_options: Options | None = None,
    info_keys: InfoKeys | Mapping[str, str] | None = None,
    max_episode_steps: int | None = None,
) -> Comparison:
    """Plays each policy on the same episodes. The other arguments are those of `evaluate`.

    Args:
        policies: Two or more that `evaluate` takes, by their names.
        env: Any env that `evaluate` takes.
        episodes: How many each plays.
        metric: Which of `evaluate`'s figures to judge by.
        mode: Whether its "max" or its "min" is best.
    """
    if not (isinstance(policies, Mapping) and len(policies) > 1):
        raise ValueError(
            '`policies` must be a dict of two or more, as in {"old": old, "new": new}. '
            f"Received: {policies!r:.80}"
        )
    episodes, seed = COMPARED_EPISODES.check("episodes", episodes), SEED.check("seed", seed)
    mode, keys = MODE.check("mode", mode), InfoKeys.of(info_keys)
    require_metric(metric, keys)
    opened = {str(name): baselines.opened(policy) for name, policy in policies.items()}
    env = env_to_play(env, opened, env_options)
    found = {}
    # Only one of the policies may ever cause a rare event.
    with keys.required_at_the_end(), same_episodes(env, keys, seed) as same:
        for name, policy in opened.items():
            with _naming(name):  # So that one which cannot play costs no time.
                EpisodePlayer(policy, same.first, seed)
        for name, policy in opened.items():
            with _naming(name), same.source_for(policy) as source:
                evaluator = Evaluator(policy, source, episodes, max_episode_steps, seed=seed)
                same.seed_play()
                found[name] = evaluator.run(seed, greedy)
    _require_figure(metric, [x for figures in found.values() for x in figures])
    for figures in found.values():
        # An env may report success alone, and one policy may have had none.
        figures |= {x: np.zeros(episodes) for y in found.values() for x in y if x not in figures}
    return Comparison(metric, mode, found)


def env_to_play(env: EnvLike, policies: Mapping[str, Any], options: Options | None) -> Any:
    """Returns the env with these options, or for None with those of training."""
    return shared_env(env, policies) if options is None else with_options(env, options)


def shared_env(env: EnvLike, policies: Mapping[str, Any], changes: Options | None = None) -> Any:
    """Returns the env with the options that the policies have been trained with, and `changes`."""
    records = {name: EnvRecord.behind(policy) for name, policy in policies.items()}
    each = {name: x.options_for(env, changes) for name, x in records.items() if x.name}
    if len({json.dumps(options, sort_keys=True) for options in each.values()}) > 1:
        raise ValueError(
            f"The policies were trained with different options: {each}. Choose those to compare "
            "them under, with `env_options` or --env-option."
        )
    return with_options(env, next(iter(each.values()), changes))


def require_metric(metric: str, keys: InfoKeys) -> None:
    """Raises if no env could give this figure."""
    _require_figure(metric, [*_ANY_ENVS, *keys.names])


def _require_figure(metric: str, names: list[str]) -> None:
    if metric not in names:
        key = str(metric).removeprefix("info/")
        fix = f" For a key of `info`, add it to `info_keys`, and give `info/{key}`."
        fix = suggestion(str(metric), names) or fix
        if metric == SUCCESS_RATE:
            fix = " Have the env report `is_success` in the last `info` of each episode."
        elif metric in _ANY_ENVS:
            fix = " Only a game has that."
        raise ValueError(f"There is no figure {metric!r} to judge by.{fix}")


@contextlib.contextmanager
def _naming(policy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"The policy was {policy!r}.")
        raise
