"""Plain functions and chance, as policies to measure a trained one against."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

import exporters
from agents_tk.core.specs import EnvSpec, choice_counts, mask_groups
from agents_tk.core.tensors import map_nest
from agents_tk.core.types import Nest, TimeStep
from agents_tk.envs.source import EnvSource
from agents_tk.envs.trial import random_action
from exporters.formats.arrays import MASK_KEY, as_numbers, is_same_layout, split_mask
from exporters.formats.specs import ArraySpec, PolicySpec, leaves_like, named_leaves, pack

RANDOM = "random"
# Apart from the stream that an env makes of the same seed.
_STREAM = 0xBA5E


def opened(policy: Any) -> Any:
    """Loads an export's folder, or connects to a URL. Refuses what cannot be a policy."""
    if isinstance(policy, str) and "://" in policy:
        return exporters.connect_policy(policy)
    if (
        isinstance(policy, str | os.PathLike)
        and policy != RANDOM
        and Path(policy).expanduser().is_dir()
    ):
        return exporters.load_policy(policy)
    if isinstance(policy, type) or not (is_trained(policy) or callable(policy) or policy == RANDOM):
        raise TypeError(
            "A policy is an agent, an export or its folder or URL, a function from an observation "
            f'to an action, or "{RANDOM}". Received: {policy!r:.80}'
        )
    return policy


def is_trained(policy: Any) -> bool:
    """Whether it acts by itself, and knows its spaces."""
    return hasattr(policy, "act") and hasattr(policy, "spec")


def follows_its_inputs(policy: Any) -> bool:
    """Whether it gives the same greedy action again when it is shown the same step."""
    return is_trained(policy) or (policy != RANDOM and "state" not in _extras(policy))


def for_env(policy: Any, source: EnvSource, seed: int) -> Any:
    """Returns what has `spec` and `act`. A baseline takes its spaces from the env."""
    if is_trained(policy):
        return policy
    return RandomPolicy(source, seed) if policy == RANDOM else FunctionPolicy(source, policy)


class _Baseline:
    def __init__(self, source: EnvSource) -> None:
        self._env_spec: EnvSpec = source.spec
        self.spec = PolicySpec(source.spec.observation, source.spec.action, source.spec.action_mask)

    def act(
        self, observation: Nest, state: Any, action_mask: Any, greedy: bool
    ) -> tuple[Nest, Any]:
        """Takes a batch. Another seat of a turn-based env is asked for one action alone."""
        leaves = leaves_like(self.spec.observation, observation, "observation", spare_keys=True)
        rank = len(named_leaves(self.spec.observation, "")[0][1].shape)
        if np.ndim(leaves[0]) > rank:
            return self._act(observation, state, action_mask, len(leaves[0]))
        batch = pack(self.spec.observation, (np.asarray(x)[None] for x in leaves))
        mask = None if action_mask is None else np.asarray(action_mask, bool)[None]
        action, state = self._act(batch, state, mask, 1)
        return map_nest(lambda x: x[0], action), state

    def _act(self, observation: Nest, state: Any, mask: Any, rows: int) -> tuple[Nest, Any]:
        raise NotImplementedError


class RandomPolicy(_Baseline):
    """Takes any legal action, with equal chances."""

    def __init__(self, source: EnvSource, seed: int) -> None:
        super().__init__(source)
        self._generator = np.random.default_rng([seed, _STREAM])

    def _act(self, observation: Nest, state: Any, mask: Any, rows: int) -> tuple[Nest, Any]:
        step = TimeStep(observation, mask, np.zeros(rows, bool))
        return random_action(self._env_spec, step, self._generator), ()


class FunctionPolicy(_Baseline):
    """Calls a function for each env, with one observation, and holds its answer to the space.

    A function with a parameter `action_mask` gets the mask. One with `state` gets None as an
    episode starts, and returns `(action, state)`.
    """

    def __init__(self, source: EnvSource, function: Callable[..., Any]) -> None:
        super().__init__(source)
        self._function, self._name = function, getattr(function, "__name__", "The function")
        if source.wrappers.moments():
            raise ValueError(
                f"{self._name} would be shown normalised observations, whose units change as it "
                "plays. Give the env without that wrapper: agents and exports apply it themselves."
            )
        try:
            inspect.signature(function).bind(None, **dict.fromkeys(_extras(function)))
        except TypeError as error:
            raise TypeError(
                f"{self._name} must take an observation, and may take `{MASK_KEY}` and `state` by "
                f"those names: {error}."
            ) from None
        self._extras = _extras(function)
        space = (
            getattr(source.env, "single_observation_space", None) or source.env.observation_space
        )
        self._embeds_mask = isinstance(space, spaces.Dict) and MASK_KEY in space.spaces
        self._leaves = named_leaves(self.spec.action, "action")

    def _act(self, observation: Nest, state: Any, mask: Any, rows: int) -> tuple[Nest, Any]:
        actions, states = [], list(state or [None] * rows)
        for row in range(rows):
            # Copies, which the function may write into.
            seen = map_nest(lambda x, row=row: x[row].copy(), split_mask(observation)[0])
            own = {MASK_KEY: None if mask is None else mask[row].copy(), "state": states[row]}
            seen = {**seen, MASK_KEY: own[MASK_KEY]} if self._embeds_mask else seen
            answer = self._function(seen, **{name: own[name] for name in self._extras})
            try:
                if "state" in self._extras:
                    answer, states[row] = _pair(answer)
                actions.append(self._checked(answer, None if mask is None else mask[row]))
            except ValueError as error:
                raise ValueError(f"{self._name} has returned {answer!r:.80}. {error}") from None
        return pack(self.spec.action, map(np.stack, zip(*actions, strict=True))), states

    def _checked(self, answer: Any, mask: np.ndarray | None) -> list[np.ndarray]:
        values = zip(self._leaves, leaves_like(self.spec.action, answer, "action"), strict=True)
        leaves = [_member(name, spec, value) for (name, spec), value in values]
        if mask is not None:
            pairs = zip(self._leaves, leaves, strict=True)
            choices = [
                np.ravel(x - s.minimum.astype(int)) for (_, s), x in pairs if choice_counts(s).size
            ]
            if not mask[mask_groups(self._env_spec) + np.concatenate(choices)].all():
                raise ValueError(
                    f"The env's mask, {mask.astype(int)}, does not allow that. To be given the "
                    f"mask, the function needs a parameter `{MASK_KEY}`."
                )
        return leaves


def _extras(function: Callable[..., Any]) -> set[str]:
    """The first parameter is the observation, even if it is called `state`."""
    return {MASK_KEY, "state"} & set(list(inspect.signature(function).parameters)[1:])


def _pair(answer: Any) -> tuple[Any, Any]:
    if not (isinstance(answer, tuple) and len(answer) == 2):
        raise ValueError("With a parameter `state`, it must return `(action, state)`.")
    return answer


def _member(name: str, spec: ArraySpec, value: Any) -> np.ndarray:
    array = as_numbers(value, name)
    if not is_same_layout(array.shape, spec.shape):
        raise ValueError(f"`{name}` must have the shape {spec.shape}, and has {array.shape}.")
    array = array.reshape(spec.shape)
    is_whole = spec.dtype.kind == "f" or (array == np.round(array.astype(float))).all()
    array = array.astype(spec.dtype) if spec.dtype.kind == "f" else array
    if not (
        is_whole
        and np.isfinite(array).all()
        and (spec.minimum <= array).all()
        and (array <= spec.maximum).all()
    ):
        raise ValueError(f"`{name}` must lie in the env's space, {spec}. Round or clip it.")
    return array.astype(spec.dtype)
