"""Jumanji's envs."""

import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from gymnasium import spaces
from jumanji import specs, wrappers

from agents_tk.core.types import Nest
from agents_tk.envs.jax_envs.loading import defaults_of
from agents_tk.envs.jax_envs.rules import KEY, Rules, fields_of, loop_wrapper_error, unbounded_space
from exporters.formats.arrays import MASK_KEY

# The compiled loop does their work.
_LOOP_WRAPPERS = wrappers.AutoResetWrapper, wrappers.VmapWrapper, wrappers.VmapAutoResetWrapper


def names() -> Collection[str]:
    """Returns the ids."""
    return jumanji.registered_environments()


def options(name: str) -> dict[str, Any]:
    """Those of the constructor."""
    return defaults_of(type(jumanji.make(name)))


def make(name: str, /, **given: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the env, and the keywords for `rules`."""
    return jumanji.make(name, **given), {}


def rules(env: Any, _: int | None) -> Rules:
    """Describes an env. Several agents are one team, with the sum of their rewards."""
    _refuse_loop_wrappers(env)
    begin, spec = jax.jit(env.reset), env.action_spec
    mask = (fields_of(jax.eval_shape(begin, KEY)[1].observation) or {}).get(MASK_KEY)
    space = specs.jumanji_specs_to_gym_spaces(spec)
    # A mask over whole combinations cannot be split among the elements, so they become one choice.
    counts = tuple(np.ravel(getattr(space, "nvec", ())).tolist())
    is_joint = mask is not None and len(counts) > 1 and mask.shape == counts
    if is_joint:
        space = spaces.Discrete(math.prod(counts))
    elif mask is not None and isinstance(space, spaces.Box):
        space = spaces.MultiDiscrete(np.full(space.shape, mask.shape[-1]))

    def observe(timestep: Any) -> Nest:
        if mask is None:
            return timestep.observation
        parts = dict(fields_of(timestep.observation) or {})
        legal = parts[MASK_KEY].reshape(-1) if is_joint else parts[MASK_KEY]
        # With no legal move left, as for a trapped snake, the episode ends only on making one.
        return parts | {MASK_KEY: (legal | ~legal.any(-1, keepdims=True)).reshape(-1)}

    def reset(key: jax.Array) -> tuple[Any, Nest]:
        state, timestep = begin(key)
        return state, observe(timestep)

    def step(state: Any, action: jax.Array, _: jax.Array) -> tuple[Any, ...]:
        action = jnp.stack(jnp.unravel_index(action, counts)) if is_joint else action
        state, timestep = env.step(state, action.astype(spec.dtype))
        goes_on, reward = jnp.any(timestep.discount != 0), jnp.sum(timestep.reward)
        ends = timestep.last() & ~goes_on, timestep.last() & goes_on
        return state, observe(timestep), reward, *ends, timestep.extras

    limit = getattr(env, "time_limit", None)
    return Rules(reset, step, space, lambda x: _space(x, env.observation_spec), time_limit=limit)


def _refuse_loop_wrappers(env: Any) -> None:
    if isinstance(env, _LOOP_WRAPPERS):
        raise loop_wrapper_error(env)
    for inner in vars(env).values():
        if isinstance(inner, jumanji.Environment):
            _refuse_loop_wrappers(inner)


def _space(observation: Nest, spec: Any) -> spaces.Space:
    """Takes only bounds from the spec. Its categories include counters, and leave out a -1."""
    if isinstance(observation, dict):
        parts = {key: _space(x, getattr(spec, key, None)) for key, x in observation.items()}
        return spaces.Dict(parts)
    is_bounded = type(spec) is specs.BoundedArray and spec.shape == observation.shape
    if not is_bounded or observation.dtype.kind == "b":
        return unbounded_space(observation)
    low, high = (np.full(spec.shape, x, observation.dtype) for x in (spec.minimum, spec.maximum))
    return spaces.Box(low, high, dtype=observation.dtype)
