"""Keeping envs that restart by themselves to one episode each.

An env may walk through its scenarios from reset to reset. An episode that is started and not
scored would then leave one of them out.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from agents_tk.envs.batches import subprocesses
from agents_tk.envs.wrapping import taps

# In the process of one of a vector env's members, what holds it, and its last start.
_HOLDING = contextlib.ExitStack()
_STARTS_HERE: dict[int, Any] = {}


@contextlib.contextmanager
def holding(envs: Sequence[Any], starts: dict[int, Any], seeds: range) -> Iterator[None]:
    """Lets each single env play the episode that one of `seeds` starts, and no other.

    Before and after that, its first observation answers for it. `starts` keeps those between calls.
    """
    with taps.Taps("reset", "step") as tapped, taps.listening(_Holder(envs, starts, seeds).hear):
        for env in envs:
            tapped.add(type(env))
        yield


@contextlib.contextmanager
def holding_remote(env: AsyncVectorEnv, seeds: range) -> Iterator[None]:
    """As `holding`, in the members' processes."""
    subprocesses.visit(env, functools.partial(_hold_here, seeds))
    try:
        yield
    except BaseException:
        with contextlib.suppress(Exception):  # The error may have ended the processes.
            subprocesses.visit(env, _release_here)
        raise
    subprocesses.visit(env, _release_here)


class _Holder:
    def __init__(self, envs: Sequence[Any], starts: dict[int, Any], seeds: range) -> None:
        self._starts, self._seeds = starts, seeds
        self._outside = set(map(id, envs))  # Those that are in no call of their own.
        self._playing: set[int] = set()

    def hear(self, env: Any, name: str, make_call: Callable[[], Any], first: Any) -> Any:
        if (key := id(env)) not in self._outside:
            return make_call()
        if name == "reset" and first is not None and first in self._seeds:
            self._playing.add(key)
        if key not in self._playing and key in self._starts:
            observation, info = self._starts[key]
            info = copy.copy(info)
            results = () if name == "reset" else (0.0, False, False)
            return observation, *results, info
        self._outside.remove(key)
        try:
            result = make_call()
        finally:
            self._outside.add(key)
        # Any other result is for the env's checks to name.
        with contextlib.suppress(LookupError, TypeError, ValueError):
            if name == "reset":
                observation, info = result
                self._starts[key] = _copied(observation), info and _copied(info)
            elif result[2] or result[3]:
                self._playing.discard(key)
        return result


def _copied(value: Any) -> Any:
    """An env may write into its arrays, and an info may hold what cannot be copied."""
    if isinstance(value, dict):
        return {key: _copied(x) for key, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.copy() if hasattr(value, "__array__") and hasattr(value, "copy") else value


def _hold_here(seeds: range, env: Any) -> None:
    _HOLDING.close()
    _HOLDING.enter_context(holding([env], _STARTS_HERE, seeds))


def _release_here(_: Any) -> None:
    _HOLDING.close()
