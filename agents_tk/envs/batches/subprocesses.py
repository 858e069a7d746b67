"""Running a function on the envs of an `AsyncVectorEnv`, in the processes that hold them."""

import re
import sys
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv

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
    """Goes by names, as in "<ClipAction<TimeLimit<PendulumEnv<Pendulum-v1>>>>".

    Ask this first, since a visit makes a spawned process import TensorFlow. A name that contains
    any of `more` is of note too.
    """
    harmless = [name for name in _HARMLESS if not any(part in name for part in more)]
    plain = rf"(<({'|'.join(harmless)}))*<\w+( instance>|<[\w:./-]+>>)>*"
    return not all(re.fullmatch(plain, text) for text in env.call("__str__"))


def entry_points(env: AsyncVectorEnv) -> list[str]:
    """Returns where each member's class is from, by the id in its name, if it has one."""
    ids = [re.search(r"<([\w:./-]+)>>|$", text)[1] for text in env.call("__str__")]  # type: ignore[index]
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
    # Gymnasium calls an attribute without its env, which only the worker's own frame holds.
    held = sys._getframe(1).f_locals.values()
    try:
        return function(next(x for x in held if isinstance(x, gymnasium.Env)))
    except Exception as error:  # Raising would end the process.
        return error
