"""Looking inside wrapped envs."""

import re
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from agents_tk.envs.tensor_env import TensorEnv
from agents_tk.envs.wrappers import FrameStack

_CHANGING_WRAPPERS = (
    FrameStack,
    gymnasium.ObservationWrapper,
    gymnasium.ActionWrapper,
    gymnasium.wrappers.AtariPreprocessing,
    gymnasium.wrappers.FrameStackObservation,
    gymnasium.vector.VectorObservationWrapper,
    gymnasium.vector.VectorActionWrapper,
)


def unwrap(env: Any) -> Iterator[Any]:
    """Yields an env and each one inside it. Of a vector env's members, the first stands for all."""
    while isinstance(env, gymnasium.Env | VectorEnv | TensorEnv):
        yield env
        env = env.envs[0] if isinstance(env, SyncVectorEnv) else vars(env).get("env")


def changing_wrappers(env: Any) -> list[str]:
    """Names the wrappers that change observations or actions."""
    names = []
    for layer in unwrap(env):
        if isinstance(layer, _CHANGING_WRAPPERS) or _changes_spaces(layer):
            names.append(type(layer).__name__)
        if isinstance(layer, AsyncVectorEnv):
            # A worker can give only the names, as in "<NormalizeObservation<TimeLimit<...>>>".
            known = {kind.__name__ for kind in _subclasses(_CHANGING_WRAPPERS)}
            names += [n for n in re.findall(r"<(\w+)", layer.call("__str__")[0]) if n in known]
    return names


def time_limit(env: Any) -> int:
    """Returns the env's own limit on an episode's steps, or 0 if none is known."""
    holders = [holder for layer in unwrap(env) for holder in (layer, getattr(layer, "spec", None))]
    return max(getattr(holder, "max_episode_steps", None) or 0 for holder in holders)


def _subclasses(kinds: Any) -> list[type]:
    return [found for kind in kinds for found in (kind, *_subclasses(kind.__subclasses__()))]


def _changes_spaces(env: Any) -> bool:
    return isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper) and (
        env.observation_space != env.env.observation_space
        or env.action_space != env.env.action_space
    )
