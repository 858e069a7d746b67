"""MuJoCo Playground's envs, which have Brax's interface."""

from collections.abc import Collection, Mapping
from typing import Any

from mujoco_playground import registry

from agents_tk.envs.jax_envs import brax_envs
from agents_tk.envs.jax_envs.rules import Rules
from exporters.runtime.internals import playground_config

# Its default, Warp, is all custom calls.
_IN_JAX = {"impl": "jax"}


def names() -> Collection[str]:
    """Returns the ids."""
    return registry.ALL_ENVS


def options(name: str) -> dict[str, Any]:
    """Its config, with a dot in each nested key."""
    return _dotted(registry.get_default_config(name).to_dict()) | _IN_JAX


def make(name: str, /, **given: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the env, and the keywords for `rules`."""
    return registry.load(name, config_overrides=_IN_JAX | given), {}


def rules(env: Any, limit: int | None) -> Rules:
    """Describes an env, with the episodes that its config asks for."""
    config = playground_config(env)
    episode = {
        "episode_length": config.get("episode_length", 1000),
        "action_repeat": config.get("action_repeat", 1),
    }
    return brax_envs.rules(env, limit, episode)


def _dotted(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in config.items():
        is_group = isinstance(value, Mapping)
        found |= _dotted(value, f"{prefix}{key}.") if is_group else {prefix + key: value}
    return found
