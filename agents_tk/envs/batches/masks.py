"""Where envs keep their action masks, and whether a mask can be read in only one way."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from agents_tk.core.specs import EnvSpec, choice_counts
from agents_tk.core.types import Nest
from exporters.formats.arrays import MASK_KEY, RowError, is_nested_mask, mask_parts, split_mask
from exporters.formats.specs import named_leaves

MASK_METHOD = "action_masks"


def mask_method(env: gymnasium.Env) -> Callable[[], Any] | None:
    """Returns what asks a single env for its mask, if it has such a method."""
    if not env.has_wrapper_attr(MASK_METHOD):
        return None
    return lambda: read_masks(env.get_wrapper_attr(MASK_METHOD))


def find_mask(observation: Any, info: Any, method: Callable[[], Any] | None) -> Any:
    """Returns the mask from wherever the env keeps it, or None."""
    mask = split_mask(observation)[1]
    if mask is None and isinstance(info, Mapping):
        mask = info.get(MASK_KEY)
    return method() if mask is None and method else mask


def read_masks(value: Any) -> Any:
    """An env's `action_masks` may be a method or a property."""
    return value() if callable(value) else value


def refuse_late_mask(info: Any, index: int) -> None:
    """Raises if an env whose reset had no mask reports one, which would go unheeded."""
    if info and isinstance(info, Mapping) and MASK_KEY in info:
        raise RowError(f"`step` reports an `{MASK_KEY}`, so `reset` must report one too.", index)


def spec_with_mask(observation_space: Any, action_space: Any, mask: Any) -> EnvSpec:
    """Makes an env's spec, given a sample of its mask or None."""
    spec = EnvSpec.from_spaces(observation_space, action_space, masked=mask is not None)
    if mask is not None:
        mask_parts(mask, spec.action)
        _require_clear_order(action_space, spec.action, mask)
    return spec


def _require_clear_order(space: Any, action: Nest, mask: Any) -> None:
    """A flat mask is read with keys sorted, while its author may have used their declared order."""
    nested = is_nested_mask(mask)
    if isinstance(space, spaces.Tuple):
        for index, part in enumerate(space):
            _require_clear_order(part, action[index], mask[index] if nested else None)
    elif isinstance(space, spaces.Dict):
        keys = [key for key in space.spaces if _has_choices(action[key])]
        if not nested and keys != sorted(keys):
            raise ValueError(
                f"The order of a flat `{MASK_KEY}` is unclear for the action keys {keys}. "
                "Report a dict of masks with those keys, or declare the keys in sorted order."
            )
        for key in keys:
            _require_clear_order(space[key], action[key], mask.get(key) if nested else None)


def _has_choices(action: Nest) -> bool:
    return any(choice_counts(leaf).size for _, leaf in named_leaves(action, ""))


def require_legal(mask: np.ndarray, action: np.ndarray, who: str) -> None:
    """Raises if one choice of a batch is illegal, unless its row has no legal choice."""
    is_legal = (mask & (action[:, None] == np.arange(mask.shape[1]))).any(axis=1)
    for row in np.flatnonzero(~is_legal & mask.any(axis=1)).tolist():
        legal = np.flatnonzero(mask[row]).tolist()
        raise RowError(f"{who} {action[row]} is illegal. The legal ones are {legal}.", row)
