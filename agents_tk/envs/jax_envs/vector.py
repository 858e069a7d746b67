"""A JAX env that cannot be lowered, as a Gymnasium vector env under `jax.jit`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from agents_tk.core.types import Nest
from agents_tk.envs.jax_envs.rules import FlatEnv
from exporters.formats.arrays import MASK_KEY


class JaxVectorEnv(VectorEnv):
    """It restarts only the envs that it is told to, with Gymnasium's `reset_mask`."""

    def __init__(self, env: FlatEnv, num_envs: int) -> None:
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        self.num_envs = num_envs
        self.single_observation_space = env.observation_space
        self.single_action_space = env.rules.action_space
        self.observation_space = batch_space(env.observation_space, num_envs)
        self.action_space = batch_space(env.rules.action_space, num_envs)

        def restart(state: Nest, observation: Nest, is_due: jax.Array, key: jax.Array) -> Nest:
            return jax.lax.cond(is_due, lambda: env.reset(key), lambda: (state, observation))

        def step(state: Nest, action: Nest, key: jax.Array) -> Nest:
            action = jax.tree.map(lambda x, like: x.astype(like.dtype), action, env.action)
            return env.step(state, action, key)

        self._reset, self._restart = _for_each(env.reset), _for_each(restart)
        self._step = _for_each(step)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if (is_due := (options or {}).get("reset_mask")) is None:
            self._now = self._reset(self._keys())
        else:
            self._now = self._restart(*self._now, is_due, self._keys())
        return jax.device_get(self._now[1]), self._info()

    def step(self, actions: Any) -> tuple[Any, ...]:
        result = self._step(self._now[0], actions, self._keys())
        self._now = result[:2]
        return *jax.device_get(result[1:]), self._info()

    def _keys(self) -> np.ndarray:
        return self.np_random.integers(2**32, size=(self.num_envs, 2), dtype=np.uint32)

    def _info(self) -> dict[str, Any]:
        info, mask = jax.device_get((self._now[0]["info"], self._now[0].get("mask")))
        return _flagged(info) | ({} if mask is None else {MASK_KEY: mask})


def _for_each(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap`, a callback would need a rule for batches, and would run in untaken branches."""
    return jax.jit(lambda *batches: jax.lax.map(lambda row: function(*row), batches))


def _flagged(info: dict[str, Any]) -> dict[str, Any]:
    """Adds Gymnasium's flags of which envs have each number. After a reset none has any."""
    found = {}
    for key, value in info.items():
        if isinstance(value, dict):
            found[key] = _flagged(value)
        else:
            found[key], found[f"_{key}"] = value, ~np.isnan(value)
    return found
