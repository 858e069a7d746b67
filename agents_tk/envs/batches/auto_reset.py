"""A batch of compiled envs that restarts each finished episode, and is held to its spec."""

from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.core.randomness import derive
from agents_tk.core.specs import EnvSpec
from agents_tk.core.tensors import map_nest, select
from agents_tk.core.types import Nest, Outcome, Seed, Tensor, TimeStep
from agents_tk.envs.batches import tensor_infos
from agents_tk.envs.batches.masks import find_mask, spec_with_mask
from agents_tk.envs.figures import InfoKeys
from agents_tk.envs.tensor_env import STEP_RESULT, TensorEnv, look_at_start, own_reward
from exporters.formats.arrays import is_same_layout, mask_parts, split_mask
from exporters.formats.specs import ArraySpec, leaves_like, named_leaves, pack


def read_spec(env: TensorEnv) -> EnvSpec:
    """Returns the env's spec, resetting it once to learn whether it has masks."""
    for name in ("observation_space", "action_space"):
        if not hasattr(env, name):
            raise ValueError(f"{type(env).__name__} must set `{name}` to a Gymnasium space.")

    def read(start: Any) -> EnvSpec:
        state, observation = _unpack(start, 2, "reset", "(state, observation)")
        mask = find_mask(observation, None, lambda: env.action_mask(state))
        return spec_with_mask(env.observation_space, env.action_space, _in_parts(mask))

    return look_at_start(env, 1, read)


class AutoReset:
    """Pure functions over `num_envs` copies of `env`. Shapes are checked as they are traced."""

    def __init__(
        self, env: TensorEnv, spec: EnvSpec, num_envs: int, info_keys: InfoKeys | None = None
    ) -> None:
        self.env, self.info_keys = env, info_keys
        self.spec = spec
        self.num_envs = num_envs

    def reset(self, seed: Seed) -> tuple[Nest, TimeStep]:
        """Starts an episode in every env."""
        return self._started(*self.env.reset(self.num_envs, seed))

    def step(self, state: Nest, action: Nest, seed: Seed) -> tuple[Nest, Outcome]:
        """Steps every env, and restarts those whose episode ends."""
        result = _unpack(self.env.step(state, action, derive(seed, 0)), 5, "step", STEP_RESULT)
        stepped = map_nest(tf.convert_to_tensor, result[0])
        _require_same_layout(state, stepped)
        next_step = self._time_step(stepped, result[1], first=False)
        reward = self._scalars(result[2], "float32", "reward")
        terminated = self._scalars(result[3], "bool", "terminated")
        truncated = self._scalars(result[4], "bool", "truncated")
        ended = terminated | truncated
        restarted = self._started(*self.env.reset_rows(ended, derive(seed, 1)))
        state, following_step = select(ended, restarted, (stepped, next_step))
        valid = tf.ones((self.num_envs,), tf.bool)
        own = own_reward(result[2])
        own = () if own is result[2] else self._scalars(own, "float32", "reward")
        keys, ends = self.info_keys, (terminated, truncated)
        info = tensor_infos.read(self.env.step_info(stepped), keys, self.num_envs) if keys else ()
        return state, Outcome(reward, *ends, next_step, valid, following_step, own, info)

    def _started(self, state: Nest, observation: Nest) -> tuple[Nest, TimeStep]:
        state = map_nest(tf.convert_to_tensor, state)
        for leaf in tf.nest.flatten(state):
            if leaf.shape[:1] != (self.num_envs,):
                raise ValueError(
                    f"Each tensor of the env's state must lead with the batch size, "
                    f"{self.num_envs}. Received from `reset`: shape {leaf.shape}"
                )
        return state, self._time_step(state, observation, first=True)

    def _time_step(self, state: Nest, observation: Nest, first: bool) -> TimeStep:
        observation, mask = split_mask(observation)
        values = leaves_like(self.spec.observation, observation, "observation", spare_keys=True)
        named = zip(named_leaves(self.spec.observation, "observation"), values, strict=True)
        leaves = [self._conform(value, spec, name) for (name, spec), value in named]
        if self.spec.action_mask:
            mask = self.env.action_mask(state) if mask is None else mask
            parts = mask_parts(_in_parts(mask), self.spec.action)
            rows = [tf.reshape(tf.cast(part, tf.bool), (self.num_envs, -1)) for part in parts]
            mask = self._conform(tf.concat(rows, axis=1), self.spec.action_mask, "action_mask")
        return TimeStep(
            pack(self.spec.observation, leaves),
            () if mask is None else mask,
            tf.fill((self.num_envs,), first),
        )

    def _scalars(self, value: Any, dtype: str, name: str) -> Tensor:
        if np.isscalar(value) or tf.convert_to_tensor(value).shape.rank == 0:
            value = tf.fill((self.num_envs,), value)
        return self._conform(value, ArraySpec((), dtype), name)

    def _conform(self, value: Any, spec: ArraySpec, name: str) -> Tensor:
        tensor = tf.convert_to_tensor(value)
        shape = (self.num_envs, *spec.shape)
        if not tensor.shape.is_compatible_with(shape):
            is_batch = tensor.shape[:1] == shape[:1]
            if is_batch and is_same_layout(tensor.shape[1:], spec.shape):
                return self._conform(tf.reshape(tensor, shape), spec, name)
            fix = ". Sum several rewards over `axis=1`." if is_batch and name == "reward" else ""
            raise ValueError(
                f"The env's `{name}` must have shape {shape}, with the batch first. "
                f"Received: shape {tensor.shape}{fix}"
            )
        if tensor.dtype.is_floating and spec.dtype.kind in "iu":
            raise ValueError(
                f"The env's `{name}` must have the dtype {spec.dtype}, as its space says. "
                f"Received: {tensor.dtype.name}"
            )
        return tf.ensure_shape(tf.cast(tensor, spec.dtype), shape)


def _in_parts(mask: Any) -> Any:
    """A list of tensors holds a mask's parts, each of which leads with the batch."""
    if isinstance(mask, dict):
        return {key: _in_parts(part) for key, part in mask.items()}
    is_list = isinstance(mask, list) and any(map(tf.is_tensor, tf.nest.flatten(mask)))
    return tuple(map(_in_parts, mask)) if is_list or isinstance(mask, tuple) else mask


def _unpack(result: Any, count: int, method: str, expected: str) -> tuple[Any, ...]:
    result = tuple(result) if isinstance(result, list) else result
    if not isinstance(result, tuple) or len(result) != count:
        found = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise ValueError(f"A TensorEnv's `{method}` must return {expected}. Received: {found}")
    return result


def _require_same_layout(before: Nest, after: Nest) -> None:
    def layout(state: Nest) -> Nest:
        return map_nest(lambda x: f"{x.dtype.name}{x.shape.as_list()}", state)

    if layout(before) != layout(after):
        raise ValueError(
            f"The env's `step` must keep the structure, shapes and dtypes of the state, "
            f"{layout(before)}. Received: {layout(after)}"
        )
