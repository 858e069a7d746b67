"""A JAX env that cannot be lowered, as a Gymnasium vector env under `jax.jit`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from agents_tk.core.types import Nest
from agents_tk.envs.jax_envs.rules import FlatEnv
from exporters.formats.arrays import MASK_KEY


class JaxVectorEnv(VectorEnv):
    """An env whose episode has ended spends its next step on starting another."""

    def __init__(self, env: FlatEnv, num_envs: int) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.num_envs = num_envs
        self.single_observation_space = env.observation_space
        self.single_action_space = env.rules.action_space
        self.observation_space = batch_space(env.observation_space, num_envs)
        self.action_space = batch_space(env.rules.action_space, num_envs)

        def advance(state: Nest, has_ended: jax.Array, action: Nest, keys: jax.Array) -> Nest:
            action = jax.tree.map(lambda x, like: x.astype(like.dtype), action, env.action)
            restarted = *env.reset(keys[0]), 0.0, False, False
            stepped = env.step(state, action, keys[1])
            return jax.tree.map(lambda *pair: jnp.where(has_ended, *pair), restarted, stepped)

        self._reset, self._advance = jax.jit(jax.vmap(env.reset)), jax.jit(jax.vmap(advance))

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, observation = self._reset(self._keys())
        self._has_ended = np.zeros(self.num_envs, bool)
        return jax.device_get(observation), self._info()

    def step(self, actions: Any) -> tuple[Any, ...]:
        self._state, *result = self._advance(self._state, self._has_ended, actions, self._keys(2))
        observation, reward, terminated, truncated = jax.device_get(result)
        self._has_ended = terminated | truncated
        return observation, reward, terminated, truncated, self._info()

    def _keys(self, *count: int) -> np.ndarray:
        return self.np_random.integers(2**32, size=(self.num_envs, *count, 2), dtype=np.uint32)

    def _info(self) -> dict[str, Any]:
        info, mask = jax.device_get((self._state["info"], self._state.get("mask")))
        return _flagged(info) | ({} if mask is None else {MASK_KEY: mask})


def _flagged(info: dict[str, Any]) -> dict[str, Any]:
    """Adds Gymnasium's flags of which envs have each number. After a reset none has any."""
    found = {}
    for key, value in info.items():
        if isinstance(value, dict):
            found[key] = _flagged(value)
        else:
            found[key], found[f"_{key}"] = value, ~np.isnan(value)
    return found
