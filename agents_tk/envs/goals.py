"""Asking one of Gymnasium's goal envs what a step would have brought under another goal."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from agents_tk.core.specs import EnvSpec
from agents_tk.envs.batches.own_rewards import REWARD_WRAPPERS
from agents_tk.envs.source import EnvSource
from agents_tk.envs.wrapping.unwrapping import unwrap

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_REWARD, _TERMINATED = "compute_reward", "compute_terminated"
_PROBES = 8

OfPairs = Callable[[np.ndarray, np.ndarray], np.ndarray]


def require_goals(spec: EnvSpec) -> None:
    """Raises unless the observation has an achieved goal, which can stand for the desired one."""
    observation = spec.observation if isinstance(spec.observation, dict) else {}
    shapes = [getattr(observation.get(key), "shape", None) for key in (ACHIEVED, DESIRED)]
    if None in shapes or shapes[0] != shapes[1]:
        found = {key: getattr(x, "shape", "nested") for key, x in observation.items()}
        raise ValueError(
            f"`hindsight` needs a Dict observation whose {ACHIEVED!r} and {DESIRED!r} are arrays "
            f"of one shape. This env's {f'has {found}' if found else 'is no Dict'}."
        )


class GoalRules:
    """An env's `compute_reward`, and any `compute_terminated`, for batches of goals."""

    def __init__(self, source: EnvSource) -> None:
        layers = list(unwrap(source.env))
        owners = [x for x in layers if isinstance(x, gymnasium.Env) and hasattr(x, _REWARD)]
        if not owners:
            raise ValueError(
                f"`hindsight` needs a Gymnasium env in this process that has the method "
                f"`{_REWARD}(achieved_goal, desired_goal, info)`, and {source.name} is none. Add "
                "the method, or give the id or the function of such an env."
            )
        for wrapper in layers[: layers.index(owners[0])]:
            _require_neutral(wrapper)
        space = owners[0].observation_space[ACHIEVED]  # type: ignore[index]
        self._dtype = space.dtype
        achieved = np.array(_samples(space))
        # Half of these have reached their goal.
        probe = achieved, np.concatenate([achieved[: _PROBES // 2]] * 2)
        self._reward = _of_pairs(getattr(owners[0], _REWARD), *probe)
        ends = (getattr(x, _TERMINATED, None) for x in layers if isinstance(x, gymnasium.Env))
        self._terminated = (method := next(filter(None, ends), None)) and _of_pairs(method, *probe)

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each pair's reward, and whether it would end an episode."""
        pairs = achieved.astype(self._dtype), desired.astype(self._dtype)
        ends = self._terminated(*pairs) != 0 if self._terminated else np.zeros(len(achieved), bool)
        return self._reward(*pairs), ends


def _samples(space: gymnasium.Space) -> list[Any]:
    (space := copy.deepcopy(space)).seed(0)
    return [space.sample() for _ in range(_PROBES)]


def _require_neutral(wrapper: Any) -> None:
    """The env's method would be asked in the wrapper's units, or would answer in its own."""
    changes = isinstance(wrapper, REWARD_WRAPPERS) and "rewards"
    is_vector = isinstance(wrapper, gymnasium.vector.VectorObservationWrapper)
    if is_vector or isinstance(wrapper, gymnasium.ObservationWrapper):
        inner = _samples(wrapper.env.observation_space)[0]
        outer = (wrapper.observations if is_vector else wrapper.observation)(copy.deepcopy(inner))
        is_same = isinstance(inner, dict) and all(
            key in inner and np.allclose(inner[key], outer[key]) for key in (ACHIEVED, DESIRED)
        )
        changes = not is_same and "goals"
    if changes:
        raise ValueError(
            f"The wrapper {type(wrapper).__name__} changes the {changes}, which the env's "
            f"`{_REWARD}` knows nothing of. With `hindsight`, leave the wrapper out, or give it a "
            f"`{_REWARD}` of its own."
        )


def _of_pairs(method: Callable[..., Any], achieved: np.ndarray, desired: np.ndarray) -> OfPairs:
    """Many envs' methods take a whole batch, which is far quicker. Others give one wrong number."""

    def in_turn(*goals: np.ndarray) -> np.ndarray:
        answers = [method(*pair, {}) for pair in zip(*goals, strict=True)]
        return np.array(answers, np.float32).reshape(len(answers))

    def at_once(*goals: np.ndarray) -> np.ndarray:
        return np.asarray(method(*goals, np.full(len(goals[0]), {})), np.float32)

    try:
        expected = in_turn(achieved, desired)
    except Exception as error:  # The user's code may raise anything.
        raise ValueError(
            f"With `hindsight`, the env's `{method.__name__}` must give one number from the two "
            f"goals alone, and an empty `info`. It has failed with {error!r}."
        ) from error
    with contextlib.suppress(Exception):
        found = at_once(achieved, desired)
        if found.shape == expected.shape and np.allclose(found, expected):
            return at_once
    return in_turn
