"""Listening to the calls of some classes' methods, for a while.

The class is tapped and not the instance, since users' code copies, saves, swaps and compares its
envs. It would notice a proxy, or an attribute.
"""

import collections
import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

# Is given the instance, the method's name, the call itself, and its first argument if it has any.
Listener = Callable[[Any, str, Callable[[], Any], Any], Any]

_LISTENER: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("tap", default=None)
# Several threads may tap one class, and end in any order.
_LOCK = threading.Lock()
_USERS: collections.Counter[tuple[type, str]] = collections.Counter()
_OWN_METHODS: dict[tuple[type, str], Any] = {}


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Hands this thread's calls of tapped methods to a listener, which must make them.

    Any earlier listener hears those that it makes.
    """
    earlier = _LISTENER.get()

    def both(instance: Any, name: str, call: Callable[[], Any], first: Any) -> Any:
        assert earlier is not None
        return listener(instance, name, lambda: earlier(instance, name, call, first), first)

    token = _LISTENER.set(both if earlier else listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


class Taps(contextlib.ExitStack):
    """Taps these methods of each class that is added, until it exits."""

    def __init__(self, *names: str) -> None:
        super().__init__()
        self._names = names
        self._kinds: set[type] = set()

    def add(self, kind: type) -> None:
        """Adding a class again does nothing."""
        if kind not in self._kinds:
            self._kinds.add(kind)
            for name in self._names:
                self.enter_context(_tapped(kind, name))


@contextlib.contextmanager
def _tapped(kind: type, name: str) -> Iterator[None]:
    """Taps a method, and then leaves its class as it was."""
    key = kind, name
    with _LOCK:
        if not _USERS[key]:
            _OWN_METHODS[key] = vars(kind).get(name)
            setattr(kind, name, _tap(kind, name))
        _USERS[key] += 1
    try:
        yield
    finally:
        with _LOCK:
            _USERS[key] -= 1
            if not _USERS[key]:
                del _USERS[key]
                own = _OWN_METHODS.pop(key)
                setattr(kind, name, own) if own else delattr(kind, name)


def _tap(kind: Any, name: str) -> Callable[..., Any]:
    own = vars(kind).get(name)

    @functools.wraps(getattr(kind, name))
    def tap(self: Any, /, *arguments: Any, **options: Any) -> Any:
        method = own.__get__(self) if own else getattr(super(kind, self), name)
        if not (listener := _LISTENER.get()):
            return method(*arguments, **options)
        first = arguments[0] if arguments else next(iter(options.values()), None)
        return listener(self, name, functools.partial(method, *arguments, **options), first)

    return tap
