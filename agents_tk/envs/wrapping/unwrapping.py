"""Looking inside wrapped envs."""

from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorEnv

from agents_tk.envs.tensor_env import TensorEnv


def unwrap(env: Any) -> Iterator[Any]:
    """Yields an env and each one inside it. Of a vector env's members, the first stands for all."""
    while isinstance(env, gymnasium.Env | VectorEnv | TensorEnv):
        yield env
        env = env.envs[0] if isinstance(env, SyncVectorEnv) else vars(env).get("env")


def peel(env: Any) -> tuple[list[Any], Any]:
    """Returns an env's wrappers from the outermost, and the env or the vector env inside them."""
    wrappers = []
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper) or (
        isinstance(env, TensorEnv) and isinstance(vars(env).get("env"), TensorEnv)
    ):
        wrappers.append(env)
        env = vars(env)["env"]
    return wrappers, env


def time_limit(env: Any) -> int:
    """Returns the env's own limit on an episode's steps, or 0 if none is known."""
    holders = [holder for layer in unwrap(env) for holder in (layer, getattr(layer, "spec", None))]
    return max(getattr(holder, "max_episode_steps", None) or 0 for holder in holders)
