"""Running a function on the envs of an `AsyncVectorEnv`, in the processes that hold them."""

from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv

from exporters.runtime import internals

_VISITOR = "_agents_tk_visitor"
# Gymnasium's wrappers that leave observations and actions alone.
_HARMLESS = [
    "Autoreset",
    "ClipReward",
    "HumanRendering",
    "NormalizeReward",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
    "TransformReward",
]


def has_wrappers_of_note(env: AsyncVectorEnv, *more: str) -> bool:
    """Goes by the names of the members' wrappers.

    Ask this first, since a visit makes a spawned process import TensorFlow. A name that contains
    any of `more` is of note too.
    """
    harmless = [name for name in _HARMLESS if not any(part in name for part in more)]
    return any(set(names).difference(harmless) for names, _ in internals.worker_names(env))


def entry_points(env: AsyncVectorEnv) -> list[str]:
    """Returns where each member's class is from, by the id in its name, if it has one."""
    ids = [known or "" for _, known in internals.worker_names(env)]
    return [str(getattr(gymnasium.registry.get(x), "entry_point", "")) for x in ids]


def visit(env: AsyncVectorEnv, function: Callable[[gymnasium.Env], Any]) -> list[Any]:
    """Returns what a module's function gives for each env."""
    env.set_attr(_VISITOR, _visitor)
    answers = list(env.call(_VISITOR, function))
    for answer in answers:
        if isinstance(answer, Exception):
            raise answer
    return answers


def _visitor(function: Callable[[gymnasium.Env], Any]) -> Any:
    try:
        return function(internals.worker_local(gymnasium.Env))
    except Exception as error:  # Raising would end the process.
        return error
