"""All that a run is made from: its env, its agent, and every setting."""

import dataclasses
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from agents_tk.core.rules import Rule, suggestion
from agents_tk.external.opened import is_address
from agents_tk.runs import config_file
from agents_tk.runs.agent_classes import find_settings, normalized
from agents_tk.runs.presets import RunSettings, find_preset
from agents_tk.settings import AGENT_SETTINGS
from agents_tk.settings.shared import AgentSettings

KEYS = dict.fromkeys(["env", "agent", "out", "preset", *RunSettings.fields()]) | {
    name: None for settings in AGENT_SETTINGS.values() for name in settings.fields()
}
# These say when to stop, how to save, and where to collect, and so may differ when a run resumes.
_LIMITS = (
    "workers",
    "max_lag",
    "steps",
    "target_return",
    "time_budget",
    "checkpoint_seconds",
    "keep_checkpoints",
    "wrappers_applied",
)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Nothing in it is left to a preset or to chance."""

    env: str
    agent: str
    settings: AgentSettings
    run: RunSettings

    @classmethod
    def resolve(cls, given: Mapping[str, Any]) -> Self:
        """Fills in what the flags or a file have not given, from a preset and the defaults."""
        values = dict(given)
        env, agent = values.pop("env", None), normalized(values.pop("agent", "ppo"))
        if not isinstance(env, str):
            raise ValueError('Name the env, as in `agents-tk train CartPole-v1` or env = "...".')
        fields = RunSettings.fields() | find_settings(agent).fields()
        if values.pop("preset", True):
            values = find_preset(agent, env.strip()) | values
        for name, value in values.items():
            if name not in fields:
                owners = [key for key, other in AGENT_SETTINGS.items() if name in other.fields()]
                if not owners:
                    raise ValueError(f"There is no setting {name!r}.{suggestion(name, fields)}")
                raise ValueError(
                    f"--{name.replace('_', '-')} is not a setting of {agent}. "
                    f"Leave it out, or set --agent to {' or '.join(owners)}."
                )
            values[name] = config_file.checked(name, value, fields[name].metadata["rule"])
        if values.get("seed") is None:
            values["seed"] = secrets.randbelow(2**31)
        run = RunSettings(**{x: values.pop(x) for x in RunSettings.fields() if x in values})
        if run.workers and run.num_envs and "num_envs" not in given:
            run.change({"num_envs": run.num_envs + -run.num_envs % run.workers})
        if run.workers and (run.num_envs or 0) % run.workers:
            raise ValueError(f"{run.workers} workers cannot share {run.num_envs} envs evenly.")
        return cls(env.strip(), agent, find_settings(agent)(**values), run)

    def values(self) -> dict[str, Any]:
        """Returns what `resolve` makes this very recipe from."""
        head = {"env": self.env, "agent": self.agent, "preset": False}
        return head | vars(self.run) | vars(self.settings)

    def resumed(self, given: Mapping[str, Any]) -> Self:
        """Returns it with any new limits. Whatever else is given must be as it was."""
        before = self.values()
        is_other_agent = normalized(given.get("agent", self.agent)) != self.agent
        picked = {"seed": self.run.seed} if given.get("seed") in (None, "none") else {}
        wanted = None if is_other_agent else self.resolve(before | dict(given) | picked)
        after = wanted.values() if wanted else {"agent": given["agent"]}
        for name, value in after.items():
            has_moved = name == "env" and is_address(value) and is_address(self.env)
            if not (name in _LIMITS or has_moved or value == before[name]):
                raise ValueError(
                    f"This run has {name} = {before[name]!r}, so it cannot resume with {value!r}. "
                    "Leave that out, or start another run."
                )
        assert wanted is not None
        return wanted


def read_settings(path: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a settings file's values beneath the flags, or names it if one of them is wrong."""
    values = config_file.read(path, KEYS, flags.get("agent")) | dict(flags)
    agent = normalized(values.get("agent", "ppo"))
    try:
        fields = RunSettings.fields() | find_settings(agent).fields()
        rules = {name: field.metadata["rule"] for name, field in fields.items()}
        for name, rule in (rules | {"preset": Rule(bool)}).items():
            if name in values and name not in flags:
                config_file.checked(name, values[name], rule)
    except ValueError as error:
        raise ValueError(f"In '{path}': {error}") from None
    return values


def origin(recipe: Recipe, may_use_preset: bool, config: Path | None) -> str:
    """Says what a new recipe has taken the settings from that no flag has given."""
    has_preset = may_use_preset and find_preset(recipe.agent, recipe.env)
    sources = ["its preset"] * bool(has_preset) + [str(config)] * bool(config)
    return " and ".join(sources) or "the default settings"
