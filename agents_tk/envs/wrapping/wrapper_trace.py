"""Seeing what a user's wrapper of a compiled env changes, from the graph that it makes."""

import contextlib
import copy
from typing import Any

import tensorflow as tf
from gymnasium.vector.utils import batch_space

from agents_tk.core.types import Nest
from agents_tk.envs.tensor_env import TensorEnv
from exporters.formats.wrapper_stack import ACTION, OBSERVATION

_ROWS = 2
_KEEPING_VALUES = {"Cast", "EnsureShape", "ExpandDims", "Identity", "Reshape", "Squeeze"}


def changed_parts(wrapper: TensorEnv) -> set[str]:
    """Returns the parts that a wrapper does not hand on as they are. Nothing runs."""
    traced = copy.copy(wrapper)
    vars(traced)["env"] = spy = _Spy(vars(wrapper)["env"])
    parts = {OBSERVATION, ACTION}

    def play(action: Nest, seed: tf.Tensor) -> None:
        state, observation = traced.reset(_ROWS, seed)
        starts_alike = _is_same(observation, spy.shown)
        observation = traced.step(state, action, seed)[1]
        if starts_alike and _is_same(observation, spy.shown):
            parts.remove(OBSERVATION)
        if spy.taken and _is_same(spy.taken[0], action):
            parts.remove(ACTION)

    example = batch_space(wrapper.action_space, _ROWS).sample()
    arguments = tf.nest.map_structure(tf.constant, example), tf.constant([0, 0])
    # One that cannot be traced may change anything. Its error is for training to report.
    with contextlib.suppress(Exception):
        tf.function(play, autograph=False).get_concrete_function(*arguments)
    return parts


class _Spy:
    """Stands for the env inside a wrapper, and notes what passes."""

    def __init__(self, env: TensorEnv) -> None:
        self._env, self.shown = env, None
        self.taken: list[Nest] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, *arguments: Any, **options: Any) -> Any:
        self.shown = (result := self._env.reset(*arguments, **options))[1]
        return result

    def step(self, state: Nest, action: Nest, seed: tf.Tensor) -> Any:
        self.taken.append(action)
        self.shown = (result := self._env.step(state, action, seed))[1]
        return result


def _is_same(given: Nest, received: Nest) -> bool:
    pairs = zip(tf.nest.flatten(given), tf.nest.flatten(received), strict=True)
    return all(_origin(ours) is _origin(theirs) for ours, theirs in pairs)


def _origin(x: Any) -> Any:
    while tf.is_symbolic_tensor(x) and x.op.type in _KEEPING_VALUES:
        if x.op.inputs[0].dtype.is_floating and not x.dtype.is_floating:  # That cast rounds.
            break
        x = x.op.inputs[0]
    return x
