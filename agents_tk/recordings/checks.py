"""Holding a user's arrays of steps to a spec. A `RowError` has the step that is wrong."""

from typing import Any

import numpy as np

from agents_tk.core.specs import EnvSpec, choice_counts, mask_groups
from agents_tk.core.types import Nest, TimeStep
from exporters.formats import arrays
from exporters.formats.arrays import RowError
from exporters.formats.specs import ArraySpec, leaves_like, named_leaves, pack

# How far, as a share of its size, rounding may have carried an action past a bound.
_ROUNDING = 1e-6


def checked_steps(spec: EnvSpec, observations: Any, action_masks: Any) -> TimeStep:
    """Returns `[T]` steps of one episode. Their masks may also be among the observations."""
    if spec.action_mask:
        observations, embedded = arrays.split_mask(observations)
        action_masks = embedded if action_masks is None else action_masks
    leaves = [arrays.as_observed(leaf) for _, leaf in named_leaves(spec.observation, "")]
    observation = _checked(pack(spec.observation, leaves), observations, "observations")
    length = count_rows(observation)
    mask: Nest = ()
    if spec.action_mask:
        if action_masks is None:
            raise ValueError("`action_masks` is missing, and the env has masks.")
        joined = arrays.join_mask(action_masks, spec.action, (length,))
        mask = arrays.cast_batch(spec.action_mask, joined, "action_masks")
    return TimeStep(observation, mask, np.arange(length) == 0)


def checked_actions(spec: EnvSpec, actions: Any) -> Nest:
    """Returns `[T]` members of the action space."""
    checked = _checked(spec.action, actions, "actions")
    leaves = leaves_like(spec.action, checked, "actions")
    for (name, leaf), rows in zip(named_leaves(spec.action, "actions"), leaves, strict=True):
        low, high = leaf.minimum.astype(float), leaf.maximum.astype(float)
        outside = (rows < low - _ROUNDING * abs(low)) | (rows > high + _ROUNDING * abs(high))
        if outside.any():
            place = tuple(np.argwhere(outside)[0])
            raise RowError(
                f"`{name}` must be {leaf}. Received: {rows[place]}. Give actions in the env's "
                "units, clipped as the env took them.",
                place[0],
            )
    return checked


def require_legal(spec: EnvSpec, actions: Nest, masks: np.ndarray) -> None:
    """Raises if a mask forbids its action."""
    pairs = zip(named_leaves(spec.action, ""), named_leaves(actions, ""), strict=True)
    choices = [
        (rows.astype(int) - leaf.minimum.astype(int)).reshape(len(rows), -1)
        for (_, leaf), (_, rows) in pairs
        if choice_counts(leaf).size
    ]
    columns = np.concatenate(choices, axis=1) + mask_groups(spec)
    if not (legal := np.take_along_axis(masks, columns, axis=1).all(axis=1)).all():
        raise RowError("`actions` has a choice that `action_masks` forbids.", int(legal.argmin()))


def count_rows(nest: Nest) -> int:
    """Returns the length of the first array."""
    return len(named_leaves(nest, "")[0][1])


def _checked(spec: Nest, values: Any, field: str) -> Nest:
    pairs = zip(named_leaves(spec, field), leaves_like(spec, values, field), strict=True)
    leaves = {name: _checked_leaf(leaf, value, name) for (name, leaf), value in pairs}
    if len(set(map(len, leaves.values()))) > 1:
        lengths = {name: len(rows) for name, rows in leaves.items()}
        raise ValueError(f"The parts of `{field}` must be equally long. Received: {lengths}")
    return pack(spec, leaves.values())


def _checked_leaf(spec: ArraySpec, value: Any, name: str) -> np.ndarray:
    rows = arrays.as_numbers(value, name)
    if not rows.ndim or rows.shape[1:] != spec.shape or not len(rows):
        wanted = ", ".join(map(str, ("steps", *spec.shape)))
        raise ValueError(f"`{name}` must have shape ({wanted}). Received: shape {rows.shape}")
    # Whole numbers for floats, or the reverse, are most likely another env's, or unscaled pixels.
    if (rows.dtype.kind == "f") != (spec.dtype.kind == "f"):
        raise ValueError(
            f"`{name}` must have a dtype like {spec.dtype}. Received: {rows.dtype}. If the values "
            "are right, cast them."
        )
    return arrays.cast_batch(spec, rows, name)
