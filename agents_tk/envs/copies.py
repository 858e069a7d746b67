"""Whether copies of a Python env, played side by side, would play different episodes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from agents_tk.envs.unwrapping import unwrap

_LIBRARIES = "gymnasium.", "ale_py.", "pettingzoo.", "agents_tk."
_DEPTH = 4


def is_from_library(name: str) -> bool:
    """Whether a module's envs are known to take each episode from its seed alone."""
    return name.startswith(_LIBRARIES)


def follows_seed(env: Any) -> bool:
    """Whether that is known of an env and its wrappers. Any other may keep a place in a list."""
    return all(is_from_library(type(x).__module__) for x in (*unwrap(env), core(env)))


def core(env: Any) -> Any:
    """Returns the object that holds a single env's state, inside its wrappers and our adapters."""
    inner = env.unwrapped
    if type(inner).__module__.startswith("agents_tk."):
        inner = getattr(inner, "adapted", inner)
    return getattr(inner, "unwrapped", inner)


def require_distinct(envs: Any) -> None:
    """Raises if two members of a batch are one env, whose steps would be mixed up."""
    if len({id(core(env)) for env in envs}) < len(envs):
        raise ValueError(
            "Several members of this batch are the same env object. Have each member's function "
            "make a new env, as in `SyncVectorEnv([lambda: MyEnv()] * 4)`."
        )


def are_alike(one: Any, other: Any) -> bool:
    """Whether two new envs, and their wrappers, have the same numbers and texts as attributes."""
    return _is_equal([*unwrap(one), core(one)], [*unwrap(other), core(other)], _DEPTH + 1)


def _is_equal(one: Any, other: Any, depth: int) -> bool:
    if one is other or not depth:
        return True
    if type(one).__qualname__ != type(other).__qualname__:
        return False
    if isinstance(one, int | float | str | bytes) or hasattr(one, "__array__"):
        try:
            np.testing.assert_array_equal(np.asarray(one), np.asarray(other))
        except (AssertionError, RuntimeError, TypeError, ValueError):
            return False
        return True
    if isinstance(one, Mapping):
        one, other = list(one.values()), list(other.values())
    if isinstance(one, list | tuple):
        pairs = zip(one, other, strict=False)
        return len(one) == len(other) and all(_is_equal(x, y, depth - 1) for x, y in pairs)
    return not hasattr(one, "__dict__") or _is_equal(vars(one), vars(other), depth)
