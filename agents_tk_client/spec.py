"""A simulator's description of its observations and actions."""

import math
import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

MASK = "action_mask"
MOST_LEAVES, MOST_AXES, MOST_ELEMENTS, MOST_CHOICES = 64, 5, 2**22, 2**16
_KEY = re.compile(r"(observation|action)(/(?!action_mask$)[\w./-]{1,40})?", re.ASCII)
_LIMITS = {"float32": (-np.inf, np.inf), "uint8": (0, 255), "int64": (-(2**62), 2**62)}


class Leaf(NamedTuple):
    """One array of a step. `choices` has the count for each element, or is None."""

    shape: tuple[int, ...]
    dtype: np.dtype
    minimum: np.ndarray
    maximum: np.ndarray
    choices: np.ndarray | None


class Spec(NamedTuple):
    """Leaves by their full names, in the order of those names."""

    observation: dict[str, Leaf]
    action: dict[str, Leaf]
    is_masked: bool

    def choice_counts(self) -> np.ndarray:
        """Returns how many choices each discrete element of the action has."""
        counts = [x.choices.ravel() for x in self.action.values() if x.choices is not None]
        return np.concatenate([np.zeros(0, np.int64), *counts])


def parse_spec(given: Any) -> Spec:
    """Reads the plain values that a client sends, or raises a ValueError."""
    if not isinstance(given, Mapping) or len(given) > MOST_LEAVES:
        raise ValueError(
            f"The spec must be a dict of at most {MOST_LEAVES} arrays, such as "
            '{"observation": {"shape": [4]}, "action": {"choices": 2}}. '
            f"Received: {reprlib.repr(given)}"
        )
    parts: dict[str, dict[str, Leaf]] = {"observation": {}, "action": {}}
    elements_left = MOST_ELEMENTS
    for key in sorted(given.keys() - {MASK}, key=str):
        if not (match := _KEY.fullmatch(str(key))):
            raise ValueError(
                f"The spec has the key {reprlib.repr(key)}. The keys are `{MASK}`, `observation`, "
                "`action`, and those two with /NAME, of up to 40 letters, digits or any of _./-"
            )
        try:
            parts[match[1]][key] = leaf = _parse_leaf(given[key], match[1], elements_left)
            elements_left -= math.prod(leaf.shape)
        except (OverflowError, TypeError, ValueError) as error:
            received = reprlib.repr(given[key])
            raise ValueError(f"In `{key}`, {error}. Received: {received}") from None
    for part, leaves in parts.items():
        if not leaves or (part in leaves and len(leaves) > 1):
            raise ValueError(f"The spec must have either `{part}`, or keys like `{part}/NAME`.")
    spec = Spec(parts["observation"], parts["action"], given.get(MASK, False))
    if spec.is_masked not in (True, False) or (spec.is_masked and not spec.choice_counts().size):
        raise ValueError(f"`{MASK}` must be true or false, and needs an action with `choices`.")
    return spec


def by_name(leaves: Mapping[str, Leaf], value: Any) -> dict[str, np.ndarray]:
    """Copies a batch, which is one array or a dict by NAME, as arrays by their full names."""
    arrays = {}
    for key, leaf in leaves.items():
        if (name := key.partition("/")[2]) and not (isinstance(value, Mapping) and name in value):
            raise ValueError(f"`{key}` is missing. Give a dict that has the key {name!r}.")
        given = np.asarray(value[name] if name else value)
        if given.ndim == 0 or not len(given) or given.shape[1:] != leaf.shape:
            raise ValueError(
                f"`{key}` must have a row of shape {leaf.shape} for each of 1 or more instances. "
                f"Received: shape {given.shape}"
            )
        arrays[key] = given.astype(leaf.dtype)
        if given.dtype != leaf.dtype and leaf.dtype.kind != "f" and (arrays[key] != given).any():
            raise ValueError(f"`{key}` has values that are not {leaf.dtype}.")
    return arrays


def as_given(arrays: Mapping[str, Any]) -> Any:
    """Undoes `by_name`."""
    short = {key.partition("/")[2]: array for key, array in arrays.items()}
    return short.get("", short)


def _parse_leaf(given: Any, part: str, elements_left: int) -> Leaf:
    has_choices = isinstance(given, Mapping) and "choices" in given
    known = {"shape", "choices"} if has_choices else {"shape", "dtype", "minimum", "maximum"}
    if not isinstance(given, Mapping) or given.keys() - known:
        raise ValueError(f"there must be a dict with no keys but {sorted(known)}")
    choices = _counts("choices", given["choices"]) if has_choices else None
    sizes = _counts("shape", given.get("shape", () if choices is None else choices.shape))
    shape = tuple(sizes.ravel().tolist())
    if sizes.ndim > 1 or len(shape) > MOST_AXES or math.prod(shape) > elements_left:
        raise ValueError(f"`shape` may have {MOST_AXES} axes, and all {MOST_ELEMENTS:,} elements")
    if choices is not None:
        if (choices := np.broadcast_to(choices, shape)).sum() > MOST_CHOICES:
            raise ValueError(f"`choices` may add up to {MOST_CHOICES:,}")
        return Leaf(shape, np.dtype("int64"), np.zeros_like(choices), choices - 1, choices)
    dtypes = list(_LIMITS) if part == "observation" else ["float32"]
    if (dtype := given.get("dtype", "float32")) not in dtypes:
        raise ValueError(f"`dtype` must be one of {dtypes}, unless there are `choices`")
    least, most = _LIMITS[dtype]
    low, high = (
        np.broadcast_to(np.array(limit if given.get(key) is None else given[key], float), shape)
        for key, limit in (("minimum", least), ("maximum", most))
    )
    if not ((least <= low) & (low <= high) & (high <= most) & (low < 1e38) & (high > -1e38)).all():
        raise ValueError(f"`minimum` must be at most `maximum`, and both must fit {dtype}")
    with np.errstate(over="ignore"):
        return Leaf(shape, np.dtype(dtype), low.astype(dtype), high.astype(dtype), None)


def _counts(name: str, value: Any) -> np.ndarray:
    counts = np.array(value, float)
    if not ((counts >= 1) & (counts <= MOST_ELEMENTS) & (counts == np.floor(counts))).all():
        raise ValueError(f"`{name}` must hold whole numbers from 1 to {MOST_ELEMENTS:,}")
    return counts.astype(np.int64)
