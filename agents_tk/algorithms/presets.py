"""Making an agent from an env's tuned settings."""

from collections.abc import Mapping
from typing import Any

from agents_tk import schedules
from agents_tk.core.rules import OPTIONAL_COUNT
from agents_tk.settings import CLASS_NAMES
from agents_tk.settings.presets import DEFAULT_STEPS, find_preset


def make_agent(kind: Any, env: str, steps: int | None, arguments: Mapping[str, Any]) -> Any:
    """Does the work of `Agent.from_preset`. A subclass of a built-in agent has that one's."""
    if not isinstance(env, str):
        raise TypeError(f"A preset is found by the env's id, as text. Received: {env!r:.80}")
    ours = [base.__name__ for base in kind.__mro__ if base.__module__.startswith("agents_tk.")]
    preset = find_preset(next((key for key, x in CLASS_NAMES.items() if x in ours), ""), env)
    arguments = dict(arguments)
    num_envs = OPTIONAL_COUNT.check("num_envs", arguments.pop("num_envs", preset.get("num_envs")))
    has_length = bool(steps or preset)
    steps = OPTIONAL_COUNT.check("steps", steps) or preset.get("steps", DEFAULT_STEPS)
    values = {name: x for name, x in preset.items() if name in kind.Settings.fields()} | arguments
    rate, anneals = (
        values.get(name, getattr(kind.Settings, name))
        for name in ("learning_rate", "anneal_learning_rate")
    )
    # As a schedule, it may span several calls of `fit`.
    if anneals and has_length and not callable(rate):
        values["learning_rate"] = schedules.Linear(rate, 0, steps)
    agent = kind(env, **values)
    agent.planned_steps, agent.train_state.num_envs = steps, num_envs
    return agent
