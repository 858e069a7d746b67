"""Listening to the calls of some classes' methods, for a while.

The class is tapped and not the instance, since users' code copies, saves, swaps and compares its
envs. It would notice a proxy, or an attribute.
"""

import contextlib
import contextvars
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

# Is given the instance, the method's name, the call itself, and its first argument if it has any.
Listener = Callable[[Any, str, Callable[[], Any], Any], Any]
# Is given an instance and its method, and returns what the caller gets instead.
Wrap = Callable[[Any, Callable[..., Any]], Callable[..., Any]]

_LISTENER: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("tap", default=None)
# Several threads may patch one class. A guard may be collected while its thread holds this.
_LOCK = threading.RLock()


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
                self.enter_context(patched(kind, name))


class Patch:
    """Stands in a class for one method. A pickled class has no trace of it.

    Attributes:
        own: The class's own method, or None if it inherits one.
        users: Each one's `Wrap`, or None for one that taps. It is replaced and never changed,
            since other threads may be reading it.
    """

    def __init__(self, kind: Any, name: str) -> None:
        self._kind, self._name, self.own = kind, name, vars(kind).get(name)
        self.users: dict[object, Wrap | None] = {}

        @functools.wraps(getattr(kind, name))
        def tap(instance: Any, /, *arguments: Any, **options: Any) -> Any:
            call = functools.partial(
                self._original(instance, type(instance)), *arguments, **options
            )
            first = arguments[0] if arguments else next(iter(options.values()), None)
            return (
                listener(instance, name, call, first) if (listener := _LISTENER.get()) else call()
            )

        self._tap: Any = tap

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        wraps = self.users.values()
        method = (self._tap.__get__ if None in wraps else self._original)(instance, owner)
        for wrap in filter(None, wraps):
            method = wrap(instance, method)
        return method

    def __reduce__(self) -> tuple[Any, ...]:
        """A class from a script or a notebook is pickled by value, with all its attributes."""
        return operator.getitem, ((self.own or self._original(None, self._kind),), 0)

    def is_in_place(self) -> bool:
        """Whether nobody has replaced the method since."""
        return vars(self._kind).get(self._name) is self

    def _original(self, instance: Any, owner: type | None) -> Any:
        if self.own is None:
            return getattr(super(self._kind, owner if instance is None else instance), self._name)
        return self.own.__get__(instance, owner) if hasattr(self.own, "__get__") else self.own


@contextlib.contextmanager
def patched(kind: type, name: str, wrap: Wrap | None = None) -> Iterator[Patch]:
    """Wraps a method, or else taps it. The last user to leave puts the class back as it was."""
    key = object()
    with _LOCK:
        if not isinstance(patch := vars(kind).get(name), Patch):
            setattr(kind, name, patch := Patch(kind, name))
        patch.users = patch.users | {key: wrap}
    try:
        yield patch
    finally:
        with _LOCK:
            patch.users = {other: x for other, x in patch.users.items() if other is not key}
            if not patch.users and patch.is_in_place():
                setattr(kind, name, patch.own) if patch.own else delattr(kind, name)
