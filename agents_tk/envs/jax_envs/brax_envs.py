"""Brax's envs."""

import inspect
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import jax
from brax import envs
from brax.envs.wrappers import training
from gymnasium import spaces

from agents_tk.envs.jax_envs.loading import defaults_of
from agents_tk.envs.jax_envs.rules import Rules, loop_wrapper_error
from exporters.runtime.internals import brax_registry

_EPISODE = {key: defaults_of(envs.create)[key] for key in ("episode_length", "action_repeat")}
# The compiled loop does their work.
_LOOP_WRAPPERS = training.AutoResetWrapper, training.VmapWrapper


def names() -> Collection[str]:
    """Returns the ids."""
    return brax_registry(envs)


def options(name: str) -> dict[str, Any]:
    """Those of the constructor, and of the episode."""
    kind = brax_registry(envs)[name]
    physics = {"n_frames": None} if "kwargs" in inspect.signature(kind).parameters else {}
    return physics | defaults_of(kind) | _EPISODE


def make(name: str, /, **given: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the env, and the keywords for `rules`."""
    if given.get("episode_length", 1) is None:
        raise ValueError("`episode_length` must be a number. For no limit, give a large one.")
    with warnings.catch_warnings():  # The manual passes this on, once.
        warnings.filterwarnings("ignore", ".*not actively being maintained")
        return envs.create(name, auto_reset=False, **given), {}


def rules(env: Any, limit: int | None, episode: dict[str, int] = _EPISODE) -> Rules:
    """Describes an env. One without an `EpisodeWrapper` gets one, of any `limit` steps."""
    while isinstance(env, _LOOP_WRAPPERS):
        env = env.env
    layers = [env]
    while "env" in vars(layers[-1]):
        layers.append(layers[-1].env)
    for layer in layers:
        if any(word in type(layer).__name__ for word in ("AutoReset", "Vmap")):
            raise loop_wrapper_error(layer)
    if not any(isinstance(x, training.EpisodeWrapper) for x in layers):
        length = limit * episode["action_repeat"] if limit else episode["episode_length"]
        env = training.EpisodeWrapper(env, length, episode["action_repeat"])

    def reset(key: jax.Array) -> tuple[Any, Any]:
        state = env.reset(key)
        return state, _renamed(state.obs)

    def step(state: Any, action: jax.Array, _: jax.Array) -> tuple[Any, ...]:
        state = env.step(state, action)
        truncated = state.info.get("truncation", 0) != 0
        return (
            state,
            _renamed(state.obs),
            state.reward,
            (state.done != 0) & ~truncated,
            truncated,
            state.metrics,
        )

    steps = -(-env.episode_length // env.action_repeat)
    return Rules(reset, step, spaces.Box(-1, 1, (env.action_size,)), time_limit=steps)


def _renamed(seen: Any) -> Any:
    """Gives what is meant for the critic alone the name that PPO's `privileged` looks for."""
    if not isinstance(seen, Mapping):
        return seen
    return {"privileged" if key == "privileged_state" else key: x for key, x in seen.items()}
