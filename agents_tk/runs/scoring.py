"""Scoring, comparing and explaining the policies that a command names."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import exporters
from agents_tk.analysis import comparison, explanation
from agents_tk.analysis.results import Comparison
from agents_tk.core.global_seeds import IMPORTING, PLAYING, seed_globals
from agents_tk.datasets.columns import names_dataset
from agents_tk.envs.figures import InfoKeys
from agents_tk.envs.options import WithOptions, with_options
from agents_tk.envs.registry import find_factory, find_member
from agents_tk.estimates.result import Estimate
from agents_tk.external.opened import is_address
from agents_tk.runs import video
from agents_tk.runs.actions import load_policy
from agents_tk.runs.folder import RunFolder
from agents_tk.runs.logs import open_dataset
from agents_tk.training import baselines, estimation
from agents_tk.training.evaluation import evaluate
from agents_tk_client.addresses import parse_address

# A path, or as text a URL, "random" or `module:function`.
Named = Path | str


@dataclasses.dataclass(frozen=True)
class Contest:
    """Policies that have been opened, and what they are to play.

    Attributes:
        env: Gymnasium's env and not its twin, with the options of training and of the flags.
        info_keys: Those of the flags, and of any of the runs that trained on this env.
    """

    policies: dict[str, Any]
    env_name: str
    env: Any
    info_keys: InfoKeys

    @classmethod
    def open(
        cls,
        named: Sequence[Named],
        env: str | None,
        seed: int,
        env_options: Mapping[str, Any] | None = None,
        info_keys: Mapping[str, str] | None = None,
        columns: Mapping[str, Any] | None = None,
    ) -> "Contest":
        """Takes the arguments and the flags of a command."""
        if len(set(map(str, named))) < len(named):
            raise ValueError(f"A policy is named twice among {list(map(str, named))}. Keep one.")
        runs = [run for x in named if isinstance(x, Path) and (run := RunFolder.around(x))]
        name = env or _env_of(runs, named[0])
        recorded = [run.tables()["info_keys"] for run in runs if _trained_on(run, name)]
        known = {key: how for table in recorded for key, how in table.items()}
        keys = InfoKeys(known | dict(info_keys or {}))
        keys.seen |= known.keys()  # Training has seen them, though a good policy may never.
        seed_globals(seed, IMPORTING)
        policies = {str(x): _opened(x) for x in named}
        if names_dataset(name):
            data = open_dataset(name, columns or {}, policies.values())
            return cls(policies, name, with_options(data, env_options), keys)
        made = comparison.shared_env(name, policies, env_options)
        if isinstance(made, str) and not is_address(made):
            find_factory(made)  # Imports its module while the seed is that of importing.
            made = WithOptions(made, {})
        # Again, since each kind of policy draws another amount as it loads.
        seed_globals(seed, PLAYING)
        return cls(policies, name, made, keys)

    @property
    def is_logged(self) -> bool:
        """Whether the env is a dataset."""
        return names_dataset(self.env_name)

    @property
    def env_options(self) -> dict[str, Any]:
        """Those that the env is made with."""
        return getattr(self.env, "options", {})

    @property
    def title(self) -> str:
        """The env's name, with any options."""
        options = ", ".join(f"{key}={x!r:.40}" for key, x in self.env_options.items())
        return f"{self.env_name} ({options})" if options else self.env_name

    def evaluate(self, film: Path | None = None, **options: Any) -> dict[str, Any]:
        """Scores the one policy, and may film it."""
        (policy,) = self.policies.values()
        if film:
            video.require_format(film)
        result = evaluate(policy, self.env, info_keys=self.info_keys, verbose=0, **options)
        if film:
            episode = options["seed"], options["greedy"], options["max_episode_steps"]
            seed_globals(options["seed"], PLAYING)
            video.record(policy, self.env, film, *episode)
        return result

    def compare(self, **options: Any) -> Comparison:
        """Compares all the policies."""
        return comparison.compare(
            self.policies, self.env, env_options={}, info_keys=self.info_keys, **options
        )

    def explain(self, name: str, **options: Any) -> explanation.Explanation:
        """Explains one of the policies."""
        return explanation.explain(self.policies[name], self.env, **options)


def estimate(named: Named, data: str, columns: Mapping[str, Any], **options: Any) -> Estimate:
    """Does the work of `agents-tk estimate`."""
    policy = _opened(named)
    return estimation.estimate(policy, open_dataset(data, columns, [policy]), **options)


def _opened(named: Named) -> Any:
    if isinstance(named, Path):
        return load_policy(named)
    if "://" in named:
        return exporters.connect_policy(named)
    is_baseline = named in (baselines.RANDOM, estimation.LOGGED)
    return named if is_baseline else baselines.opened(find_member(named))


def _trained_on(run: RunFolder, env: str) -> bool:
    """A run whose record is damaged can still be scored."""
    try:
        return run.env() == env
    except ValueError:
        return False


def _env_of(runs: Sequence[RunFolder], first: Named) -> str:
    """The folder may be anyone's, so it chooses no code to import and no port to open to others."""
    if not (envs := {run.env(): run for run in runs}):
        raise ValueError(f"'{first}' is not part of a run folder, so name the env with --env.")
    if len(envs) > 1:
        raise ValueError(f"The runs trained on different envs, {list(envs)}. Name one with --env.")
    ((env, run),) = envs.items()
    if is_address(env):
        risk = "opens a port to other hosts" if _allows_remote(env) else None
    else:
        # Both `module:factory` and Gymnasium's `module:Id-v0`.
        risk = "imports a module" if ":" in env else None
    if risk:
        raise ValueError(
            f"The env that '{run.record}' names {risk}. If you trust it, add "
            f"--env {shlex.quote(env)}"
        )
    return env


def _allows_remote(address: str) -> bool:
    return "allow_remote" in parse_address(address, ("tcp", "shm", "godot")).options
