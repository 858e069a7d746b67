"""Noticing whether anyone else plays a Python env, while training has left it in mid-episode.

As in `taps`, the class is changed and not the instance. But a guard outlasts `fit`, so all others
still get the class's own methods, and a pickled class has no trace of it.
"""

import functools
import inspect
import operator
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

_METHODS = "reset", "step", "close"
# A guard may be collected, and so released, while its thread holds this.
_LOCK = threading.RLock()


class Guard:
    """Lasts until it is released or dropped.

    Attributes:
        is_complete: Whether every one of the envs' methods could be guarded.
    """

    def __init__(self, envs: Iterable[Any]) -> None:
        self._envs = {id(env): env for env in envs}
        self._has_heard, self.is_complete = False, True
        self._sentries: list[_Sentry] = []
        for kind in set(map(type, self._envs.values())):
            for name in _METHODS:
                self._post(kind, name)
        if any(name in attributes(env) for env in self._envs.values() for name in _METHODS):
            self.is_complete = False
        self.release = weakref.finalize(self, _withdraw, self._sentries, id(self))

    def is_tripped(self) -> bool:
        """Whether an env has been reset, stepped or closed, or has had one of those replaced."""
        return self._has_heard or not all(sentry.is_in_place() for sentry in self._sentries)

    def _post(self, kind: type, name: str) -> None:
        if not hasattr(kind, name):
            return
        with _LOCK:
            if not isinstance(sentry := vars(kind).get(name), _Sentry):
                try:
                    setattr(kind, name, sentry := _Sentry(kind, name))
                except TypeError:  # A class that is written in C.
                    self.is_complete = False
                    return
            sentry.guards = sentry.guards | {id(self): weakref.ref(self)}
            self._sentries.append(sentry)


def attributes(env: Any) -> dict[str, Any]:
    """Returns an instance's own, which one with slots lacks."""
    return getattr(env, "__dict__", {})


class _Sentry:
    """Stands in a class for one method."""

    def __init__(self, kind: Any, name: str) -> None:
        self.kind, self.name, self.own = kind, name, vars(kind).get(name)
        # Replaced and never changed, since other threads may be reading it.
        self.guards: dict[int, weakref.ref[Guard]] = {}

    def __get__(self, env: Any, owner: type | None = None) -> Any:
        if self.own is None:
            method = getattr(super(self.kind, owner if env is None else env), self.name)
        else:
            method = self.own.__get__(env, owner) if hasattr(self.own, "__get__") else self.own
        for reference in self.guards.values():
            if (guard := reference()) and id(env) in guard._envs:
                method = _heard(reference, env, method)
        return method

    def __reduce__(self) -> tuple[Any, ...]:
        """A class from a script or a notebook is pickled by value, with all its attributes."""
        method = getattr(self.kind, self.name) if self.own is None else self.own
        return operator.getitem, ((method,), 0)

    def is_in_place(self) -> bool:
        return vars(self.kind).get(self.name) is self


def _heard(reference: weakref.ref[Guard], env: Any, method: Callable[..., Any]) -> Any:
    @functools.wraps(method.__func__ if inspect.ismethod(method) else method)
    def call(_: Any, /, *arguments: Any, **options: Any) -> Any:
        if guard := reference():
            guard._has_heard = True
        return method(*arguments, **options)

    return types.MethodType(call, env)


def _withdraw(sentries: list[_Sentry], key: int) -> None:
    with _LOCK:
        for sentry in sentries:
            sentry.guards = {other: x for other, x in sentry.guards.items() if other != key}
            if sentry.guards or not sentry.is_in_place():
                continue
            if sentry.own is None:
                delattr(sentry.kind, sentry.name)
            else:
                setattr(sentry.kind, sentry.name, sentry.own)
