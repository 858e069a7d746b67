"""Making an agent from an env's tuned settings."""

from collections.abc import Mapping
from typing import Any

from agents_tk import schedules
from agents_tk.core.rules import OPTIONAL_COUNT
from agents_tk.settings import CLASS_NAMES
from agents_tk.settings.presets import DEFAULT_STEPS, find_preset

_OF_A_RUN = "num_envs", "anneal_learning_rate"


def make_agent(kind: Any, env: str, steps: int | None, arguments: Mapping[str, Any]) -> Any:
    """Does the work of `Agent.from_preset`. A subclass of a built-in agent has that one's."""
    if not isinstance(env, str):
        raise TypeError(f"A preset is found by the env's id, as text. Received: {env!r:.80}")
    ours = [base.__name__ for base in kind.__mro__ if base.__module__.startswith("agents_tk.")]
    preset = find_preset(next((key for key, x in CLASS_NAMES.items() if x in ours), ""), env)
    run = {name: x for name, x in arguments.items() if name in _OF_A_RUN}
    preset, arguments = preset | run, {k: x for k, x in arguments.items() if k not in run}
    steps = OPTIONAL_COUNT.check("steps", steps) or preset.get("steps", DEFAULT_STEPS)
    fields = kind.Settings.fields()
    values = {name: x for name, x in preset.items() if name in fields} | arguments
    if preset.get("anneal_learning_rate"):
        rate = values.get("learning_rate", fields["learning_rate"].default)
        values["learning_rate"] = annealed(rate, steps)
    agent = kind(env, **values)
    agent.planned_steps, agent.train_state.num_envs = (
        steps,
        OPTIONAL_COUNT.check("num_envs", preset.get("num_envs")),
    )
    return agent


def annealed(rate: Any, steps: int) -> Any:
    """Returns a rate that falls linearly to 0, unless it has a schedule already."""
    return rate if callable(rate) else schedules.Linear(rate, 0, steps)
