"""What an export's manifest says of the agent that it has come from."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from exporters.formats.manifest import LOGGED


def provenance(agent: Any) -> dict[str, Any]:
    """Returns its kind, its env, its seed, how far it has trained, and how well."""
    record = {"agent": type(agent).__name__, **agent.env_notes, "seed": agent.seed}
    record["env_steps"] = steps = int(agent.env_steps.numpy())
    if not steps and agent.policy.is_untrained:
        record["is_untrained"] = True
    history = getattr(getattr(agent, "history", None), "history", {})
    return record | last_score({name: values[-1] for name, values in history.items()}, steps)


def last_score(logs: Mapping[str, Any], env_steps: int) -> dict[str, Any]:
    """Returns an epoch's return as a part of the manifest, if it is that of these weights."""
    for name in ("val_episode_return", "episode_return"):
        with contextlib.suppress(KeyError):
            if logs["env_steps"] == env_steps and math.isfinite(logs[name]):
                return {LOGGED: {name: float(logs[name])}}
    return {}
