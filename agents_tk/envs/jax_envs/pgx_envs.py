"""Pgx's games."""

from collections.abc import Collection
from typing import Any

import jax
import pgx
from gymnasium import spaces

from agents_tk.envs.jax_envs.loading import defaults_of
from agents_tk.envs.jax_envs.rules import KEY, Rules


def names() -> Collection[str]:
    """Returns the ids."""
    return pgx.available_envs()


def options(name: str) -> dict[str, Any]:
    """Those of the constructor."""
    return defaults_of(type(pgx.make(name))) | _set_by(name)


def make(name: str, /, **given: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the env, and the keywords for `rules`."""
    env = pgx.make(name)
    return type(env)(**_set_by(name) | given) if given else env, {}


def rules(env: Any, _: int | None) -> Rules:
    """Describes a game for one player or for two."""
    if env.num_players > 2:
        raise ValueError(
            f"{env.id} has {env.num_players} players, and a game here has one or two. To learn one "
            "seat, play the others inside a `step` of your own, and give that to `from_jax`."
        )
    begin = jax.jit(env.init)

    def reset(key: jax.Array) -> tuple[Any, jax.Array]:
        state = begin(key)
        return state, state.observation

    def step(state: Any, action: jax.Array, key: jax.Array) -> tuple[Any, ...]:
        after = env.step(state, action, key)
        reward = after.rewards[state.current_player]
        return after, after.observation, reward, after.terminated, after.truncated

    return Rules(
        reset,
        step,
        spaces.Discrete(jax.eval_shape(begin, KEY).legal_action_mask.size),
        action_mask=lambda state: state.legal_action_mask,
        player=(lambda state: state.current_player) if env.num_players == 2 else None,
    )


def _set_by(name: str) -> dict[str, int]:
    """Two ids share the class of Go."""
    return {"size": int(name.rpartition("x")[2])} if name.startswith("go_") else {}
