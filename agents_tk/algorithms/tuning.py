"""Listing and changing the settings of an agent that exists."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from agents_tk.core.randomness import make_seed
from agents_tk.core.rules import _OTHER_NAMES, HOT, IMMUTABLE, RECOMPILE, suggestion
from agents_tk.core.tensors import split_axes
from agents_tk.core.types import Rollout

_TYPES = {int: "integer", float: "number", bool: "boolean", str: "string", tuple: "list"}
_SEED = {"type": "integer", "range": "", "class": IMMUTABLE, "meaning": "Fixes the whole run."}


def rate_owners(optimizer: Any) -> list[Any]:
    """Returns the optimizers that have a learning rate of their own."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return list(getattr(inner, "optimizers", [inner]))


def has_own_schedule(optimizer: Any) -> bool:
    """Whether a rate is computed from the count of updates, and so is no variable."""
    return not all(isinstance(x.learning_rate, keras.Variable) for x in rate_owners(optimizer))


def describe(agent: Any) -> dict[str, dict[str, Any]]:
    """Does the work of `Agent.list_parameters`."""
    rows = {"seed": {"value": agent.seed, **_SEED}}
    for name, field in agent.settings.fields().items():
        rule, value = field.metadata["rule"], getattr(agent.settings, name)
        if name == "learning_rate":  # Callbacks and the user's optimizer set it too.
            value = float(f"{agent.learning_rates()[0]:.7g}")
        rows[name] = {
            "value": agent.coefficients.logs([name])[name] if callable(value) else value,
            "type": _TYPES[rule.kind],
            "range": str(rule),
            "class": _class_of(agent, name, 0.0),
            "meaning": field.metadata["meaning"],
        }
    return rows


def classify(agent: Any, name: str, value: Any) -> tuple[Any, str]:
    """Returns the value as the setting would hold it, and what the change needs. Or it raises."""
    fields = agent.settings.fields()
    if name != "seed" and name not in fields:
        raise ValueError(
            f"{type(agent).__name__} has no parameter {name!r}.{suggestion(str(name), fields)}"
        )
    if name == "seed" or (needs := _class_of(agent, name, value)) == IMMUTABLE:
        why = " It follows the optimizer's own schedule." * (name == "learning_rate")
        raise ValueError(f"`{name}` is immutable, so it cannot be changed in this run.{why}")
    return fields[name].metadata["rule"].check(name, value), needs


def change(agent: Any, values: Mapping[str, Any]) -> None:
    """Changes hot settings, and any that need a new trace. If one is refused, none changes."""
    checked = {name: classify(agent, name, value) for name, value in values.items()}
    for name, (_, needs) in checked.items():
        if needs not in (HOT, RECOMPILE):
            raise ValueError(f"`{name}` shapes the networks or replay, so it needs a new agent.")
    before = {name: getattr(agent.settings, name) for name in values}
    agent.settings.change({name: value for name, (value, _) in checked.items()})
    agent.continuity.changed = before | agent.continuity.changed
    agent.coefficients.refresh()
    agent.follow_settings(values)
    if any(needs == RECOMPILE for _, needs in checked.values()):
        agent.continuity.forget_program(agent)


def refuse_assignment(agent: Any, name: str) -> None:
    """Raises if an attribute would look like a setting, and be ignored."""
    setting = _OTHER_NAMES.get(name, name)
    if setting == "seed" or setting in agent.settings.fields():
        fix = f'Call `agent.set_parameter("{setting}", ...)`.'
        if setting == "seed" or _class_of(agent, setting, 0.0) not in (HOT, RECOMPILE):
            fix = f"Nor can `set_parameter` change `{setting}`, so give it to a new agent."
        raise AttributeError(f"Assigning to `agent.{name}` would not change that setting. {fix}")


def rehearse(agent: Any, values: Mapping[str, Any], num_envs: int) -> None:
    """Raises if learning cannot be traced with these settings. It changes nothing."""
    policy, before = agent.policy, {name: getattr(agent.settings, name) for name in values}

    def learn() -> None:
        rows = split_axes(policy.example_transition(length * num_envs), length)
        agent.learn(Rollout(rows, policy.initial_exploring_state(num_envs)), make_seed(0))

    agent.settings.change(values)
    try:
        length = agent.prepare(num_envs)
        tf.function(learn, autograph=False).get_concrete_function()
    except Exception as error:  # Tracing has no base class of errors.
        raise ValueError(f"Training cannot run with {dict(values)}: {error}") from error
    finally:
        agent.settings.change(before)


def _class_of(agent: Any, name: str, new: Any) -> str:
    field, old = agent.settings.fields()[name], getattr(agent.settings, name)
    if name == "learning_rate" and has_own_schedule(agent.optimizer):
        return IMMUTABLE
    # A trace holds its schedules, and leaves out whatever was off.
    was_off = old is None and not field.metadata["has_fallback"]
    is_traced = was_off or new is None or callable(new)
    return RECOMPILE if field.metadata["change"] == HOT and is_traced else field.metadata["change"]
