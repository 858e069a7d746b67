"""TF-Agents' `PyEnvironment`s as Gymnasium envs. They are known by their methods alone."""

import contextlib
import operator
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from agents_tk.core.specs import PER_ARM
from agents_tk.core.tensors import map_nest
from agents_tk.core.types import Nest
from exporters.formats.arrays import MASK_KEY
from exporters.formats.specs import ArraySpec, as_plain_nest

_LAST = 2
_BANDITS = {"BanditPyEnvironment", "BanditTFEnvironment"}
# The key of a bandit's observation that says how many of its first arms are on offer.
_ARM_COUNT = "num_actions"


def adapt(env: Any) -> Any:
    """Returns a `PyEnvironment` as an `Env`, or a batched one as a `VectorEnv`. Others pass."""
    members = "observation_spec", "action_spec", "batched"
    if isinstance(env, type) or not all(hasattr(env, name) for name in members):
        return env
    # A TFPyEnvironment only turns another env's arrays into tensors.
    env = getattr(env, "pyenv", env)
    if env.batched and _BANDITS & {base.__name__ for base in type(env).__mro__}:
        return _BanditBatch(env)
    return _Batch(env) if env.batched else _Single(env)


class _Single(gymnasium.Env):
    def __init__(self, env: Any) -> None:
        self.env = self.adapted = env
        self.observation_space = _space(as_plain_nest(env.observation_spec()), is_action=False)
        self.action_space = _space(as_plain_nest(env.action_spec()), is_action=True)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Nest, dict[str, Any]]:
        if seed is not None:
            with contextlib.suppress(NotImplementedError):
                self.env.seed(seed)
        return as_plain_nest(self.env.reset().observation, self.env.observation_spec()), {}

    def step(self, action: Nest) -> tuple[Nest, Any, Any, Any, dict[str, Any]]:
        step = self.env.step(_like(self.env.action_spec(), action))
        # A last step that keeps its discount is a time limit.
        is_last, is_worthless = np.equal(step.step_type, _LAST), np.equal(step.discount, 0)
        observation = as_plain_nest(step.observation, self.env.observation_spec())
        return observation, step.reward, is_last & is_worthless, is_last & ~is_worthless, {}

    def close(self) -> None:
        self.env.close()


class _Batch(VectorEnv):
    def __init__(self, env: Any) -> None:
        self.env, self._whole = env, _Single(env)
        self.num_envs = env.batch_size
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = self._whole.observation_space
        self.single_action_space = self._whole.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Nest, dict[str, Any]]:
        # These classes disagree on what `seed` takes, and one seed for all would make them alike.
        return self._whole.reset()

    def step(self, actions: Nest) -> tuple[Nest, Any, Any, Any, dict[str, Any]]:
        return self._whole.step(actions)

    def close_extras(self, **_: Any) -> None:
        self._whole.close()


class _BanditBatch(_Batch):
    """Each step ends an episode, and its observation is the next context."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        space = self.single_observation_space
        self._arms = None
        if isinstance(space, spaces.Dict) and _ARM_COUNT in space.spaces:
            self._arms = np.arange(space[PER_ARM].shape[0])  # type: ignore[index]
            rest = {key: x for key, x in space.spaces.items() if key != _ARM_COUNT}
            space = spaces.Dict(rest | {MASK_KEY: spaces.MultiBinary(len(self._arms))})
        self.single_observation_space = space
        self.observation_space = batch_space(space, self.num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Nest, dict[str, Any]]:
        return self._context(super().reset()[0]), {}

    def step(self, actions: Nest) -> tuple[Nest, Any, Any, Any, dict[str, Any]]:
        observation, reward, *_ = super().step(actions)
        observation, ended = self._context(observation), np.ones(self.num_envs, bool)
        rows = [map_nest(operator.itemgetter(i), observation) for i in range(self.num_envs)]
        return observation, np.asarray(reward), ended, ~ended, {"final_obs": rows}

    def _context(self, observation: Nest) -> Nest:
        observation = map_nest(np.asarray, observation)
        if self._arms is not None:
            observation[MASK_KEY] = self._arms < observation.pop(_ARM_COUNT).reshape(-1, 1)
        return observation


def _space(spec: Nest, is_action: bool) -> spaces.Space:
    if isinstance(spec, Mapping):
        return spaces.Dict({key: _space(child, is_action) for key, child in spec.items()})
    if isinstance(spec, tuple):
        return spaces.Tuple([_space(child, is_action) for child in spec])
    bounds = getattr(spec, "minimum", None), getattr(spec, "maximum", None)
    leaf = ArraySpec(spec.shape, _dtype(spec), *bounds)
    low, high = (np.broadcast_to(bound, leaf.shape) for bound in (leaf.minimum, leaf.maximum))
    if is_action and leaf.dtype.kind in "iu" and leaf.bounded:
        return spaces.MultiDiscrete(np.asarray(high - low + 1), leaf.dtype, start=low)
    if leaf.dtype.kind == "b":
        low, high = low.astype(np.uint8), high.astype(np.uint8)
    return spaces.Box(low, high, leaf.shape, leaf.dtype)


def _like(spec: Nest, value: Nest) -> Nest:
    """Gives a plain nest of values the containers and the dtypes of an env's own spec."""
    if hasattr(spec, "_fields"):
        return type(spec)(**_like(spec._asdict(), value))
    if isinstance(spec, Mapping):
        return {key: _like(child, value[key]) for key, child in spec.items()}
    if isinstance(spec, list | tuple):
        return type(spec)(map(_like, spec, value))
    return np.asarray(value, _dtype(spec))


def _dtype(spec: Any) -> Any:
    return getattr(spec.dtype, "as_numpy_dtype", spec.dtype)
