"""Seeing what a user's own wrappers change, while the env is really played.

A plain `gymnasium.Wrapper` may change anything at any step, or only keep a log. A trial would
miss a rare change, and its made-up steps would get into that log.
"""

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
import wrapt
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from agents_tk.envs import subprocesses
from agents_tk.envs.unwrapping import peel
from exporters.wrapper_stack import ACTION, OBSERVATION, Change

_OWN_MODULES = "gymnasium.", "agents_tk."
# In the process of one of a vector env's members, its watch.
_LASTING: list["Watch"] = []


def parts_in_doubt(layer: Any) -> set[str]:
    """Returns the parts that pass through the user's own `reset` or `step` in a Python wrapper."""
    if not isinstance(layer, gymnasium.Wrapper | VectorWrapper):
        return set()
    if not type(layer).step.__module__.startswith(_OWN_MODULES):
        return {OBSERVATION, ACTION}
    return set() if type(layer).reset.__module__.startswith(_OWN_MODULES) else {OBSERVATION}


class Watch:
    """Compares what goes into the user's wrappers of some Python envs with what comes out.

    Attributes:
        changes: Those seen so far, by the wrappers' classes.
    """

    def __init__(self, envs: Sequence[Any]) -> None:
        self.changes: set[Change] = set()
        self._taps: list[_Tap] = []
        self._remote: list[AsyncVectorEnv] = []
        for env in envs:
            self._add(env)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Play the envs inside this. It leaves those of this process as it found them."""
        with contextlib.ExitStack() as undo:
            for tap in self._taps:
                tap.attach()
                undo.callback(tap.detach)
            yield
        for env in self._remote:
            self.changes.update(*subprocesses.visit(env, _changes_here))

    def _add(self, env: Any) -> None:
        layers, bare = peel(env)
        if outermost := list(filter(parts_in_doubt, layers))[:1]:
            self._taps.append(_Tap(_Link(outermost[0], self.changes)))
        if isinstance(bare, SyncVectorEnv):
            for member in bare.envs:
                self._add(member)
        elif isinstance(bare, AsyncVectorEnv) and subprocesses.has_wrappers_of_note(bare):
            self._remote += [bare] * any(subprocesses.visit(bare, _watch_here))


class _Tap:
    """Leads the calls that an env's outermost wrapper in doubt gets through its link."""

    def __init__(self, link: "_Link") -> None:
        self._env = link.env
        self._ours = {x: functools.partial(self._call, getattr(link, x)) for x in ("reset", "step")}

    def attach(self) -> None:
        own = vars(self._env)
        self._theirs = {name: own[name] for name in self._ours if name in own}
        own.update(self._ours)

    def detach(self) -> None:
        own = vars(self._env)
        for name in self._ours:
            own.pop(name, None)
        own.update(self._theirs)

    def _call(self, method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        self.detach()  # The user's code may copy or save its env, and must find no tap in that.
        try:
            return method(*arguments, **options)
        finally:
            self.attach()


class _Link:
    """Notes what one layer of an env takes and shows, and compares the layer inside with that."""

    def __init__(self, env: Any, changes: set[Change]) -> None:
        self.env, self._changes, self._parts = env, changes, parts_in_doubt(env)
        self._inner = _Link(env.env, changes) if any(map(parts_in_doubt, peel(env)[0])) else None
        self._stand_in = _StandIn(self)
        self._shown: Any = None
        self._taken: list[Any] = []

    def reset(self, *arguments: Any, **options: Any) -> Any:
        return self._call(self.env.reset, arguments, options)

    def step(self, action: Any, *arguments: Any, **options: Any) -> Any:
        self._taken.append(asked := _snapshot(self.env.action_space, action))
        del self._taken[1:]  # Further steps are the outer wrapper's own, such as an opponent's.
        result = self._call(self.env.step, (action, *arguments), options)
        if self._inner and self._inner._taken not in ([], [asked]):
            self._note(ACTION)
        return result

    def _call(self, method: Callable[..., Any], arguments: Any, options: Any) -> Any:
        env, inner, is_comparable = self.env, self._inner, False
        if inner:
            if env.env is not inner.env:
                inner = self._inner = _Link(env.env, self._changes)
            env.env, inner._taken = inner._stand_in, []
        try:
            result = method(*arguments, **options)
        finally:
            # A wrapper may have put another env in its place, such as the next level.
            if inner and (is_comparable := env.env is inner._stand_in):
                env.env = inner.env
        observation = result[0] if isinstance(result, tuple | list) and result else None
        self._shown = _snapshot(getattr(env, "observation_space", None), observation)
        if inner and is_comparable and inner._shown != self._shown and not _is_last(result):
            self._note(OBSERVATION)
        return result

    def _note(self, part: str) -> None:
        if part in self._parts:
            self._changes.add((type(self.env).__name__, part))


class _StandIn(wrapt.ObjectProxy):
    """What a wrapper has as its `env` during a call. A copy of it is a copy of the env."""

    def __init__(self, link: _Link) -> None:
        super().__init__(link.env)
        self._self_link = link

    def reset(self, *arguments: Any, **options: Any) -> Any:
        return self._self_link.reset(*arguments, **options)

    def step(self, *arguments: Any, **options: Any) -> Any:
        return self._self_link.step(*arguments, **options)

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self.__wrapped__], 0)


def _snapshot(space: Any, value: Any) -> Any:
    """A wrapper may write into an array. Another dtype or container is no change."""
    try:
        if space.dtype is not None:
            return np.asarray(value, space.dtype).tobytes()
        if isinstance(space, spaces.Dict):
            return [_snapshot(part, value[key]) for key, part in space.items()]
        return [_snapshot(*pair) for pair in zip(space, value, strict=True)]
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return None  # If such a value reaches the policy, the env's checks will name it.


def _is_last(result: Any) -> bool:
    """No policy acts on an episode's last observation, so a wrapper may put anything there."""
    is_step = isinstance(result, tuple) and len(result) == 5
    return is_step and bool(np.all(result[2]) or np.all(result[3]))


def _watch_here(env: Any) -> bool:
    """Watches a member for as long as its process lives. Returns whether there is any need."""
    if not _LASTING:
        _LASTING.append(Watch([env]))
        for tap in _LASTING[0]._taps:
            tap.attach()
    return bool(_LASTING[0]._taps)


def _changes_here(_: Any) -> set[Change]:
    return _LASTING[0].changes
