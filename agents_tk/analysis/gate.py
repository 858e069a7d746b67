"""Letting a version be served only if it plays no worse than the live one."""

import contextlib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import exporters
from agents_tk.analysis import comparison
from agents_tk.analysis.comparison import DEFAULT_EPISODES, compare
from agents_tk.analysis.episodes import EpisodePlayer
from agents_tk.analysis.logged_comparison import LoggedComparison
from agents_tk.analysis.results import Comparison
from agents_tk.core.global_seeds import restoring_globals
from agents_tk.core.rules import COMPARED_EPISODES, MODE, OPTIONAL_COUNT, SEED
from agents_tk.core.wording import interval, number
from agents_tk.datasets.dataset import Dataset
from agents_tk.envs.figures import InfoKeys
from agents_tk.envs.options import Options
from agents_tk.envs.source import EnvLike, EnvSource
from agents_tk.training.baselines import RANDOM
from agents_tk.training.estimation import LOGGED, Validator
from exporters.formats.versions import numbered
from exporters.shipping import changes

# Of the live version's score. One that scores lower by chance must be shown to lose less.
LARGEST_LOSS = 0.05


class Verdict(NamedTuple):
    """What a gate has found. It is true if the version has passed, and prints as the reason.

    Attributes:
        rival: The live version that it was compared with, or 0 if none was live. The rival is then
            random play, or with a dataset the policy that has made it.
        change: What promoting it has done, if it was promoted.
    """

    passed: bool
    reason: str
    version: int
    rival: int
    comparison: Comparison
    change: changes.Change | None = None

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self.reason


class Gate:
    """Compares a version with the live one on an env or a dataset, with `compare`'s arguments."""

    def __init__(
        self,
        env: EnvLike,
        *,
        episodes: int = DEFAULT_EPISODES,
        metric: str = "episode_return",
        mode: str = "max",
        greedy: bool = True,
        seed: int = 0,
        env_options: Options | None = None,
        info_keys: Mapping[str, str] | None = None,
        max_episode_steps: int | None = None,
        method: str | None = None,
    ) -> None:
        keys = InfoKeys.of(info_keys)
        comparison.require_options(env, metric, keys, env_options, max_episode_steps, method)
        self.env, self._baseline = env, LOGGED if isinstance(env, Dataset) else RANDOM
        self._options: dict[str, Any] = {
            "episodes": COMPARED_EPISODES.check("episodes", episodes),
            "metric": metric,
            "mode": MODE.check("mode", mode),
            "greedy": greedy,
            "seed": SEED.check("seed", seed),
            "env_options": env_options,
            "info_keys": info_keys,
            "max_episode_steps": OPTIONAL_COUNT.check("max_episode_steps", max_episode_steps),
            "method": method,
        }

    def check(
        self, base: str | os.PathLike[str], version: int, *, allow_changes: bool = False
    ) -> Verdict:
        """Plays both, and notes their scores in the base. It changes nothing that is served."""
        with changes.editing(base) as editor:
            folder, live = editor.require_servable(version, allow_changes), editor.base.live
            if version == live:
                raise ValueError(f"Version {version} is live already, so there is nothing to gate.")
            # Both are loaded while nothing can move them.
            policies: dict[str, Any] = {_name(version): exporters.load_policy(folder)}
            rival = _name(live) if live else self._baseline
            policies[rival] = exporters.load_policy(editor.base.served[live]) if live else rival
        result = compare(policies, self.env, **self._options)
        verdict = Verdict(*judge(result, version, rival), int(version), live, result)
        self._note(base, verdict)
        return verdict

    def promote(
        self, base: str | os.PathLike[str], version: int, *, allow_changes: bool = False
    ) -> Verdict:
        """Is `check`, and promotes a version that passes. If it is overtaken, it plays again."""
        while verdict := self.check(base, version, allow_changes=allow_changes):
            with contextlib.suppress(changes.Overtaken):
                change = changes.promote(
                    base, version, allow_changes=allow_changes, if_live=verdict.rival
                )
                return verdict._replace(change=change)
        return verdict

    def require_playable(self, agent: Any, base: Path) -> None:
        """Raises now, and not after some training, if the agent's exports could not be judged."""
        policies = {"the agent": agent}
        for live, folder in list(numbered(base).items())[-1:]:
            policies[_name(live)] = exporters.load_policy(folder)
        if isinstance(self.env, Dataset):
            for policy in policies.values():
                Validator(policy, self.env)
            return
        env = comparison.env_to_play(self.env, policies, self._options["env_options"])
        with restoring_globals(), EnvSource(env) as source:
            for policy in policies.values():
                EpisodePlayer(policy, source, 0)

    def _note(self, base: str | os.PathLike[str], verdict: Verdict) -> None:
        env, metric = self.env, self._options["metric"]
        env = env.name if isinstance(env, Dataset) else env
        env = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
        with changes.editing(base) as editor:
            ledger = editor.base.ledger
            for version in filter(None, (verdict.version, verdict.rival)):
                if math.isfinite(score := verdict.comparison.scores[_name(version)][metric]):
                    ledger.scores[version] = {"metric": metric, "score": score, "env": env}
            ledger.rejected = [x for x in ledger.rejected if x != verdict.version]
            ledger.rejected += [] if verdict else [verdict.version]
            ledger.write(editor.base.root)


def _name(version: int) -> str:
    return f"version {version}"


def judge(result: Comparison, version: int, theirs: str) -> tuple[bool, str]:
    """Returns whether the version passes against the policy of that name, and why."""
    ours, metric, is_logged = _name(version), result.metric, isinstance(result, LoggedComparison)
    if isinstance(result, LoggedComparison) and not result.estimates[ours].can_tell:
        return False, " ".join([f"Version {version} is stopped.", *result.estimates[ours].warnings])
    mean, low, high = result.difference(ours, theirs)
    score, rival = (result.scores[name][metric] for name in (ours, theirs))
    figures = (
        f"{'an estimate of' if is_logged else metric} {number(score, '', is_logged)} against "
        f"{number(rival, '', is_logged)} for {theirs}, a difference of "
        f"{number(mean, '+', is_logged)} ({interval(low, high, is_logged)})"
    )
    gain, least_gain = (mean, low) if result.mode == "max" else (-mean, -high)
    if result.better(ours, theirs) == theirs:
        return False, f"Version {version} is stopped, since it is worse: {figures}."
    # An estimate may be far noisier than play, so there it is not enough to be ahead.
    if (gain >= 0 and not is_logged) or least_gain >= -LARGEST_LOSS * abs(rival):
        return True, f"Version {version} passes: {figures}."
    return False, (
        f"Version {version} is stopped, since it may be worse by over {LARGEST_LOSS:.0%}: "
        f"{figures}. More {'rows' if is_logged else 'episodes'} would tell."
    )
