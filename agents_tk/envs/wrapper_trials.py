"""Seeing what a user's own wrapper changes, by running a copy of it around a stand-in."""

import collections
import contextlib
import copy
import inspect
import math
from typing import Any

import gymnasium
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Discrete, flatten
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import batch_space

from agents_tk.envs.masks import find_mask, mask_method
from agents_tk.envs.tensor_env import TensorEnv
from exporters.wrapper_stack import ACTION, OBSERVATION

_STEPS, _ROWS = 6, 8
_PLAIN = type(None), int, float, str, np.generic, np.ndarray, np.random.Generator, gymnasium.Space
_MUTABLE = dict, list, set, collections.deque


def changed_parts(wrapper: Any) -> set[str]:
    """Returns what a wrapper was seen to change. A Python env is reset, and is not stepped."""
    parts: set[str] = set()
    # A wrapper may refuse made-up data in any way. What it had shown until then stands.
    with contextlib.suppress(Exception):
        (_try_compiled if isinstance(wrapper, TensorEnv) else _try_python)(wrapper, parts)
    return parts


class _Spy:
    """Stands for the env inside a wrapper, and notes what passes."""

    def __init__(self, env: Any) -> None:
        self.spied, self.shown = env, None
        self.taken: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.spied, name)


class _CompiledSpy(_Spy):
    def reset(self, *arguments: Any, **options: Any) -> Any:
        self.shown = (result := self.spied.reset(*arguments, **options))[1]
        return result

    def step(self, state: Any, action: Any, seed: Any) -> Any:
        self.taken.append(action)
        self.shown = (result := self.spied.step(state, action, seed))[1]
        return result


class _Intercepted(BaseException):
    """Ends a wrapper's step where it calls the env's, past any handling of errors."""


class _PythonSpy(_Spy):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.answers = True
        self.sights, self.keeps_still = _seeded(env.observation_space), False

    def reset(self, **options: Any) -> Any:
        observation, self.info = self.spied.reset(**options)
        self.shown = copy.deepcopy(observation)
        return observation, self.info

    def step(self, action: Any) -> Any:
        self.taken.append(action)
        if not self.answers:
            raise _Intercepted
        self.shown = self.shown if self.keeps_still else self.sights.sample()
        no = np.zeros(self.spied.num_envs, bool) if hasattr(self.spied, "num_envs") else False
        return copy.deepcopy(self.shown), 1.0 * no, no, no, dict(self.info)


def _try_python(wrapper: Any, parts: set[str]) -> None:
    spy = _PythonSpy(wrapper.env)
    trial, space = _around(wrapper, spy), _seeded(wrapper.action_space)
    observation, info = trial.reset(seed=0)
    # A wrapper that is seen to have an outlet, such as a logger, gets no made-up results.
    spy.answers = _is_self_contained(wrapper)
    method = mask_method(wrapper) if isinstance(wrapper, gymnasium.Env) else None
    # With masks a policy takes only legal actions, and the mask must go on holding.
    spy.keeps_still = (mask := find_mask(observation, info, method)) is not None
    for _ in range(_STEPS):
        if not _is_same(spy.sights, observation, spy.shown):
            parts.add(OBSERVATION)
        if parts or (mask is not None and not isinstance(space, Discrete)):
            return
        action = space.sample(None if mask is None else np.asarray(mask, np.int8))
        spy.taken.clear()
        with contextlib.suppress(_Intercepted):
            observation = trial.step(copy.deepcopy(action))[0]
        if not all(_is_same(space, action, taken) for taken in spy.taken):
            parts.add(ACTION)


def _try_compiled(wrapper: Any, parts: set[str]) -> None:
    trial = _around(wrapper, spy := _CompiledSpy(wrapper.env))
    space = _seeded(batch_space(wrapper.action_space, _ROWS))
    state, observation = trial.reset(_ROWS, tf.constant([0, 0]))
    for step in range(1, _STEPS):
        if not _are_equal(observation, spy.shown):
            parts.add(OBSERVATION)
        action = tf.nest.map_structure(tf.constant, space.sample())
        spy.taken.clear()
        state, observation, *_ = trial.step(state, action, tf.constant([0, step]))
        is_free = wrapper.action_mask(state) is None
        if is_free and not all(_are_equal(action, taken) for taken in spy.taken):
            parts.add(ACTION)


def _is_self_contained(wrapper: Any) -> bool:
    """Whether a wrapper holds only data, and its code names nothing but data and arithmetic."""
    kinds = [x for x in type(wrapper).__mro__ if not x.__module__.startswith("gymnasium.")]
    methods = [x for kind in kinds for x in vars(kind).values() if inspect.isfunction(x)]
    held = [x for key, x in vars(wrapper).items() if key not in ("env", "_cached_spec")]
    for method in methods:
        names = inspect.getclosurevars(method)
        if {"print", "open", "unwrapped"} & set(method.__code__.co_names):
            return False
        shared = [
            x for key, x in {**names.globals, **names.nonlocals}.items() if key != "__class__"
        ]
        # A copy of the wrapper would still add to a list that its code names.
        if any(isinstance(x, _MUTABLE) for x in shared):
            return False
        held += shared
    return all(map(_is_data, held))


def _is_data(value: Any) -> bool:
    if isinstance(value, (tuple, *_MUTABLE)):
        items: Any = value.values() if isinstance(value, dict) else value
        return all(map(_is_data, items))
    return isinstance(value, _PLAIN) or any(value is x for x in (np, math, collections, gymnasium))


def _around(wrapper: Any, spy: _Spy) -> Any:
    trial = copy.copy(wrapper)
    vars(trial).update({key: _own(x, 2) for key, x in vars(wrapper).items()}, env=spy)
    return trial


def _own(value: Any, depth: int) -> Any:
    """Copies what a trial might change. A deep copy would also take envs, files and sockets."""
    if isinstance(value, np.random.Generator):
        return copy.deepcopy(value)
    if isinstance(value, dict) and depth:
        (own := copy.copy(value)).update({key: _own(x, depth - 1) for key, x in value.items()})
        return own
    return copy.copy(value) if isinstance(value, (np.ndarray, *_MUTABLE)) else value


def _seeded(space: Any) -> Any:
    (own := copy.deepcopy(space)).seed(0)
    return own


def _is_same(space: gymnasium.Space, ours: Any, theirs: Any) -> bool:
    """Another dtype or container for the same values is no change."""
    try:
        return data_equivalence(flatten(space, ours), flatten(space, theirs))
    except (IndexError, KeyError, TypeError, ValueError):
        return data_equivalence(ours, theirs)


def _are_equal(ours: Any, theirs: Any) -> bool:
    return all(map(np.array_equal, tf.nest.flatten(ours), tf.nest.flatten(theirs)))
