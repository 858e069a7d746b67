"""Noticing whether anyone else plays a Python env, while training has left it in mid-episode."""

import contextlib
import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

from agents_tk.envs.wrapping.taps import patched

_METHODS = "reset", "step", "close"


class Guard:
    """Lasts until it is released or dropped. Other envs still get their class's own methods.

    Attributes:
        is_complete: Whether every one of the envs' methods could be guarded.
    """

    def __init__(self, envs: Iterable[Any]) -> None:
        self._envs = {id(env): env for env in envs}
        self._used, self._patches, stack = threading.Event(), [], contextlib.ExitStack()
        self.release = weakref.finalize(self, stack.close)
        self.is_complete = not any(
            name in attributes(env) for env in self._envs.values() for name in _METHODS
        )
        # The classes hold this, so it must keep neither the guard nor the envs alive.
        wrap = functools.partial(_noting, set(self._envs), self._used)
        for kind in set(map(type, self._envs.values())):
            for name in filter(functools.partial(hasattr, kind), _METHODS):
                try:
                    self._patches.append(stack.enter_context(patched(kind, name, wrap)))
                except TypeError:  # A class that is written in C.
                    self.is_complete = False

    def is_tripped(self) -> bool:
        """Whether an env has been reset, stepped or closed, or has had one of those replaced."""
        return self._used.is_set() or not all(patch.is_in_place() for patch in self._patches)


def attributes(env: Any) -> dict[str, Any]:
    """Returns an instance's own, which one with slots lacks."""
    return getattr(env, "__dict__", {})


def _noting(
    ids: Container[int], used: threading.Event, env: Any, method: Callable[..., Any]
) -> Callable[..., Any]:
    if id(env) not in ids:
        return method

    @functools.wraps(method.__func__ if inspect.ismethod(method) else method)
    def call(_: Any, /, *arguments: Any, **options: Any) -> Any:
        used.set()
        return method(*arguments, **options)

    return types.MethodType(call, env)
