"""Gymnax's envs."""

import dataclasses
from collections.abc import Collection
from typing import Any

import gymnax
import jax
import numpy as np
from gymnasium import spaces
from gymnax.environments.environment import Environment
from gymnax.environments.spaces import gymnax_space_to_gym_space

from agents_tk.core.types import Nest
from agents_tk.envs.jax_envs.loading import defaults_of
from agents_tk.envs.jax_envs.rules import Rules, fields_of


def names() -> Collection[str]:
    """Returns the ids."""
    return gymnax.registered_envs


def options(name: str) -> dict[str, Any]:
    """Those of the constructor, and the fields of the parameters."""
    env, params = gymnax.make(name)
    return {**(fields_of(params) or {}), **defaults_of(type(env))}


def make(name: str, /, **given: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the env, and the keywords for `rules`."""
    own = defaults_of(type(gymnax.make(name)[0])).keys() if given else set()
    env, params = gymnax.make(name, **{key: given[key] for key in given.keys() & own})
    changes = {key: given[key] for key in given.keys() - own}
    changes = {key: np.array(x) if isinstance(x, list) else x for key, x in changes.items()}
    return env, {"params": dataclasses.replace(params, **changes)}


def rules(env: Any, _: int | None, params: Any = None) -> Rules:
    """Describes an env, or a wrapper around one."""
    params = env.default_params if params is None else params
    # A wrapper changes `step` and `reset`, and hands any other call to the env inside it.
    is_bare = all(getattr(type(env), x, None) is vars(Environment)[x] for x in ("reset", "step"))

    def reset(key: jax.Array) -> tuple[Any, Any]:
        observation, state = (env.reset_env if is_bare else env.reset)(key, params)
        return state, observation

    def step(state: Any, action: Any, key: jax.Array) -> tuple[Any, ...]:
        if is_bare:  # Its `step` would also work out a reset, from the other half of the key.
            result = env.step_env(jax.random.split(key)[0], state, action, params)
            observation, state, reward, terminated, info = result
            truncated = env.is_truncated(state, params)
        else:
            _, state, reward, terminated, truncated, info = env.step(key, state, action, params)
            observation = info.pop("final_observation")
        return state, observation, reward, terminated != 0, truncated, info

    def space_of(observation: Nest) -> spaces.Space:
        space = gymnax_space_to_gym_space(env.observation_space(params))
        if isinstance(space, spaces.Box) and observation.dtype.kind == "f":
            # Catch declares integers, and gives floats.
            low, high = (np.float32(x) for x in (space.low, space.high))
            return spaces.Box(low, high)
        return space

    action_space = gymnax_space_to_gym_space(env.action_space(params))
    return Rules(reset, step, action_space, space_of, time_limit=int(params.max_steps_in_episode))
