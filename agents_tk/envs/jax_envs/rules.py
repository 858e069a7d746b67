"""One JAX env as pure functions: the form that every adapter gives, and its flat form."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from agents_tk.core.specs import EnvSpec
from agents_tk.core.types import Nest
from agents_tk.envs.tensor_env import STEP_RESULT
from exporters.formats.arrays import MASK_KEY

KEY = jax.ShapeDtypeStruct((2,), np.uint32)
_NUMBERS = jax.Array, np.ndarray, np.generic, int, float


def unbounded_space(observation: Nest) -> spaces.Space:
    """Returns the widest space that has these shapes and dtypes."""
    if isinstance(observation, dict):
        return spaces.Dict({key: unbounded_space(x) for key, x in observation.items()})
    if isinstance(observation, tuple):
        return spaces.Tuple(map(unbounded_space, observation))
    dtype = np.dtype(observation.dtype)
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return spaces.Box(low, high, observation.shape, dtype.type)


@dataclasses.dataclass(frozen=True)
class Rules:
    """One env, with no batch axis. It never resets itself.

    Attributes:
        reset: From a key to `(state, observation)`.
        step: From `(state, action, key)` to what a `TensorEnv` gives, and then any `info`.
        space_of: From an observation's shapes and dtypes to its space.
        player: Only in a two-player game: who is to move in a state.
        time_limit: The most steps in an episode, if that is known.
    """

    reset: Callable[..., Any]
    step: Callable[..., Any]
    action_space: spaces.Space
    space_of: Callable[[Nest], spaces.Space] = unbounded_space
    action_mask: Callable[[Any], Any] | None = None
    player: Callable[[Any], Any] | None = None
    time_limit: int | None = None


class FlatEnv:
    """Rules whose state is a dict of plain arrays with one layout, as a compiled loop needs.

    The state has the pytree's `leaves`, the last step's `info`, and any `mask`, `player` and count
    of `steps`.
    """

    def __init__(self, rules: Rules, max_episode_steps: int | None = None) -> None:
        self.rules, self._limit = rules, max_episode_steps
        self.time_limit = min(filter(None, (rules.time_limit, max_episode_steps)), default=None)
        # Under `jit` each is traced once, however often it is called below.
        self._reset = jax.jit(lambda key: _checked_reset(rules.reset(key)))
        self._step = jax.jit(lambda *given: _checked_step(rules.step(*given)))
        self.action = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)),
            EnvSpec.from_spaces(spaces.Discrete(1), rules.action_space).action,
        )
        self._state, self._observation, self._info = self._settle_dtypes()
        self.observation_space = rules.space_of(self._observation)
        if rules.action_mask and MASK_KEY in (fields_of(self._observation) or ()):
            raise ValueError(f"The observation has an `{MASK_KEY}`, so leave out the function.")

    def reset(self, key: jax.Array) -> tuple[Nest, Nest]:
        """Returns `(state, observation)`."""
        state, observation = self._reset(key)
        nothing_yet = jax.tree.map(lambda _: jnp.float32(np.nan), self._info)
        return self._flat(state, nothing_yet, jnp.int32(0)), self._seen(observation)

    def step(self, state: Nest, action: Nest, key: jax.Array) -> tuple[Nest, ...]:
        """Returns `(state, observation, reward, terminated, truncated)`."""
        *result, info = self._step(self._pytree(state["leaves"]), action, key)
        after, observation, reward, terminated, truncated = result
        steps = state.get("steps", 0) + 1
        truncated |= steps >= self._limit if self._limit else False
        return (
            self._flat(after, info, steps),
            self._seen(observation),
            reward,
            terminated,
            truncated,
        )

    def _settle_dtypes(self) -> tuple[Any, Nest, Nest]:
        """Widens each leaf to hold what `step` makes of it, as a 0 that becomes a float needs."""
        known = jax.eval_shape(self._reset, KEY)
        while True:
            *after, _, _, _, info = jax.eval_shape(self._step, known[0], self.action, KEY)
            for name, *pair in zip(("state", "observation"), known, after, strict=True):
                _require_same_layout(name, *pair)
            wider = jax.tree.map(_wider, known, tuple(after))
            if jax.tree.leaves(wider) == jax.tree.leaves(known):
                return *known, info
            known = wider

    def _seen(self, observation: Nest) -> Nest:
        return jax.tree.map(lambda x, like: x.astype(like.dtype), observation, self._observation)

    def _flat(self, state: Any, info: Nest, steps: Any) -> Nest:
        pairs = zip(jax.tree.leaves(state), jax.tree.leaves(self._state), strict=True)
        leaves = tuple(
            jax.random.key_data(x) if _is_key(like) else x.astype(like.dtype)
            for x, like in pairs
            if like.size
        )
        flat = {"leaves": leaves, "info": info} | ({"steps": steps} if self._limit else {})
        if self.rules.action_mask:
            flat["mask"] = _plain(self.rules.action_mask(state))
        if self.rules.player:
            flat["player"] = self.rules.player(state)
        return flat

    def _pytree(self, leaves: tuple[jax.Array, ...]) -> Any:
        left = iter(leaves)

        def leaf(like: Any) -> jax.Array:
            if not like.size:
                return jnp.zeros(like.shape, like.dtype)
            if _is_key(like):
                return jax.random.wrap_key_data(next(left), dtype=like.dtype)
            return next(left)

        return jax.tree.map(leaf, self._state)


def loop_wrapper_error(wrapper: Any) -> ValueError:
    """Returns the error for a library's wrapper that batches or resets."""
    return ValueError(
        f"The env has a {type(wrapper).__name__}, and training batches and resets envs by itself. "
        "Give the env without that wrapper."
    )


def fields_of(value: Any) -> Mapping[str, Any] | None:
    """Returns the parts of a dict, a named tuple or a dataclass, and None for anything else."""
    if dataclasses.is_dataclass(value):
        return {x.name: getattr(value, x.name) for x in dataclasses.fields(value)}
    if hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return value if isinstance(value, Mapping) else None


def _plain(value: Any) -> Nest:
    """Turns a pytree into dicts and tuples, which is how a client without JAX has to send it."""
    if (fields := fields_of(value)) is not None:
        return {key: _plain(x) for key, x in fields.items() if x is not None}
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value if value is None else jnp.asarray(value)


def _figures(info: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps the single numbers."""
    found: dict[str, Any] = {}
    for key, value in info.items():
        if (fields := fields_of(value)) is not None:
            found[str(key)] = _figures(fields)
        elif (
            isinstance(value, _NUMBERS) and np.size(value) == 1 and not _is_key(jnp.asarray(value))
        ):
            found[str(key)] = jnp.asarray(value, jnp.float32).reshape(())
    return found


def _checked_reset(result: Any) -> tuple[Any, Nest]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError(f"`reset` must return (state, observation). Received: {_count(result)}")
    return result[0], _plain(result[1])


def _checked_step(result: Any) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) not in (5, 6):
        raise ValueError(
            f"`step` must return {STEP_RESULT}, and may add an `info`. Received: {_count(result)}"
        )
    state, observation, *numbers = result[:5]
    info = result[5] if len(result) == 6 else None
    for name, value in zip(("reward", "terminated", "truncated"), numbers, strict=True):
        is_one = fields_of(value) is None and value is not None and np.size(value) == 1
        if not is_one or (
            name != "reward" and jnp.issubdtype(jnp.result_type(value), jnp.floating)
        ):
            raise ValueError(
                f"`{name}` must be one {'number' if name == 'reward' else 'bool'}. Received: "
                f"{value!r:.80}. `step` is for one env, and returns {STEP_RESULT} in that order."
            )
    if (figures := fields_of({} if info is None else info)) is None:
        raise ValueError(f"The `info` from `step` must be a dict. Received: {info!r:.80}")
    pairs = zip(numbers, (jnp.float32, bool, bool), strict=True)
    numbers = [jnp.asarray(value).reshape(()).astype(dtype) for value, dtype in pairs]
    return state, _plain(observation), *numbers, _figures(figures)


def _count(result: Any) -> str:
    return f"{len(result)} values" if isinstance(result, tuple | list) else type(result).__name__


def _require_same_layout(name: str, before: Any, after: Any) -> None:
    one, other = (
        {jax.tree_util.keystr(path): x.shape for path, x in jax.tree.leaves_with_path(state)}
        for state in (before, after)
    )
    for path in one | other:
        if one.get(path) != other.get(path):
            raise ValueError(
                f"`{name}{path}` has the shape {one.get(path, 'of nothing')} from `reset`, and "
                f"{other.get(path, 'of nothing')} from `step`. Both must return `(state, "
                "observation, ...)` with the same structure and shapes."
            )
    trees: list[Any] = [jax.tree.structure(x) for x in (before, after)]
    if trees[0] != trees[1]:
        raise ValueError(
            f"`step` must keep the {name}'s structure, {trees[0]}. Received: {trees[1]}. Whatever "
            "changes must be an array."
        )


def _is_key(value: Any) -> bool:
    return jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _wider(one: Any, other: Any) -> Any:
    dtype = one.dtype
    if dtype != other.dtype:
        # A Python number takes the type of what it meets, unless that would cut off a fraction.
        strong = [x.dtype for x in (one, other) if not x.weak_type]
        is_float = any(jnp.issubdtype(x.dtype, jnp.floating) for x in (one, other))
        dtype = jnp.result_type(*strong, 0.0 if is_float else False if strong else 0)
    return jax.ShapeDtypeStruct(one.shape, dtype)
