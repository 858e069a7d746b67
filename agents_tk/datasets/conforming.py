"""Putting a dataset in the terms of a policy, which may be from another log, or from an env."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from agents_tk.core.specs import PER_ARM, EnvSpec, as_served
from agents_tk.core.types import Nest
from agents_tk.datasets.columns import plain_name
from agents_tk.datasets.dataset import Dataset, choice_names, leaves
from exporters.formats.arrays import as_observed, as_places, cast_batch, is_same_layout
from exporters.formats.specs import ArraySpec, named_leaves, pack

_NO_ID = np.iinfo(np.int64).min
# How far, as a share of its range, rounding in a file may have carried an action past a bound.
_ROUNDING = 1e-3
_LARGEST_EXACT = 2**24  # In float32.


def conformed(data: Dataset, spec: EnvSpec) -> Dataset:
    """Returns the dataset with an agent's spec, or says what does not fit."""
    if data.spec == spec:
        return data
    if data.spec.action_mask and not spec.action_mask:
        raise ValueError(
            f"{data.name} has action masks, and the agent takes none. Make it from this data."
        )
    observation, mask = inputs_for(data, spec)
    pairs = _paired(data, "action", spec.action)
    action = pack(spec.action, (_action(data, *pair) for pair in pairs))
    steps = data.steps._replace(observation=observation, action_mask=mask, action=action)
    return dataclasses.replace(data, spec=spec, steps=steps)


def inputs_for(data: Dataset, spec: Any) -> tuple[Nest, Nest]:
    """Returns the observations and the masks, as a policy with this spec takes them."""
    observation = pack(
        spec.observation, (_input(data, *x) for x in _paired(data, "observation", spec.observation))
    )
    theirs, ours = _choices(spec.action), _choices(data.spec.action)
    places = np.array([ours.get(name, -1) for name in theirs], int)
    is_in_order = not (ours and theirs) or list(ours) == list(theirs)
    own = observation.get(PER_ARM) if isinstance(observation, dict) else None
    # In a policy's own log they are in its order already, whichever actions it has played.
    if own is not None and own.shape[1] == len(ours) and not is_in_order:
        if (places < 0).any():
            raise ValueError(
                f"{data.name} has no `{PER_ARM}` features for the policy's action "
                f"{list(theirs)[places.argmin()]!r}. Give a log that has that action."
            )
        observation[PER_ARM] = own[:, places]
    for (name, leaf), values in zip(
        named_leaves(spec.observation, "observation"), leaves(observation), strict=True
    ):
        if values.shape[1:] != leaf.shape:
            raise _mismatch(
                data, f"`{name}` has the shape {values.shape[1:]}, and the policy's {leaf.shape}"
            )
    mask = data.steps.action_mask
    if not spec.action_mask:
        return observation, ()
    if not data.spec.action_mask:
        return observation, np.broadcast_to(
            True, (len(leaves(observation)[0]), *spec.action_mask.shape)
        )
    return observation, mask if is_in_order else mask[:, places] & (places >= 0)


def actions_for(data: Dataset, spec: Any) -> list[np.ndarray]:
    """Returns the leaves of the logged actions as a policy gives them, whether or not it could."""
    return [_input(data, *pair) for pair in _paired(data, "action", spec.action)]


def _choices(spec: Nest) -> dict[str, int]:
    names = choice_names(spec) if isinstance(spec, ArraySpec) else []
    return {name: place for place, name in enumerate(names)}


def _paired(
    data: Dataset, part: str, wanted: Nest
) -> list[tuple[str, ArraySpec, np.ndarray, ArraySpec]]:
    """Lists for each of the policy's leaves its name, our spec, our values, and its spec."""
    spec, nest = getattr(data.spec, part), getattr(data.steps, part)
    named = zip(named_leaves(spec, part), leaves(nest), strict=True)
    ours = {plain_name(path): (leaf, values) for (path, leaf), values in named}
    theirs = named_leaves(wanted, part)
    if all(plain_name(path) in ours for path, _ in theirs):
        return [(path, *ours[plain_name(path)], leaf) for path, leaf in theirs]
    sizes = [math.prod(leaf.shape) for _, leaf in theirs]
    if (isinstance(wanted, Mapping) and len(theirs) > 1) or sum(sizes) != sum(
        math.prod(x.shape) for x in leaves(spec)
    ):
        if not isinstance(wanted, Mapping):
            raise _mismatch(data, f"its `{part}` is not {sum(sizes)} value(s), as the policy's is")
        absent = next(path for path, _ in theirs if plain_name(path) not in ours)
        raise _mismatch(data, f"it has no `{absent}`")
    if len(theirs) == len(ours) == 1:
        if isinstance(wanted, Mapping) and isinstance(spec, Mapping):
            raise _mismatch(data, f"it has no `{theirs[0][0]}`")
        return [(theirs[0][0], *next(iter(ours.values())), theirs[0][1])]
    # For an env's array, the columns lie end to end in the order that the user has named them.
    pairs = (
        [(spec[key], nest[key]) for key in spec] if isinstance(spec, Mapping) else [(spec, nest)]
    )
    numbers = [
        _numbers(data, part, *x) for pair in pairs for x in zip(*map(leaves, pair), strict=True)
    ]
    joined = np.hstack([x.reshape(len(x), -1) for x in numbers])
    pieces = np.split(joined, np.cumsum(sizes)[:-1], axis=1)
    return [
        (path, ArraySpec(leaf.shape), x.reshape(-1, *leaf.shape), leaf)
        for (path, leaf), x in zip(theirs, pieces, strict=True)
    ]


def _input(
    data: Dataset, name: str, ours: ArraySpec, values: np.ndarray, theirs: ArraySpec
) -> np.ndarray:
    if ours == theirs:
        return values
    if theirs.categories or theirs.is_text:
        named, places, is_known = _renamed(data, name, ours, values, theirs)
        if theirs.categories and not is_known[places[data.rows]].any():
            warnings.warn(
                f"The policy knows none of the categories that `{name}` has in {data.name}, such "
                f"as {named[places[data.rows[0]]]!r:.40}. It takes {as_served(theirs)}.",
                stacklevel=2,
            )
        return (as_places(as_served(theirs), named) if theirs.categorical else named)[places]
    values = _numbers(data, name, ours, values)
    if name == f"observation/{PER_ARM}" and not is_same_layout(values.shape[1:], theirs.shape):
        return values  # Its arms are yet to be put in order.
    if theirs.fill is None and values.dtype.kind == "f" and np.isnan(values).any():
        raise ValueError(
            f"`{name}` is missing in some rows of {data.name}. The policy's own data had no such "
            "gap, so it would refuse them. Fill them in, or train a new agent on this data."
        )
    return _cast(data, as_observed(theirs), values, name)


def _action(
    data: Dataset, name: str, ours: ArraySpec, values: np.ndarray, theirs: ArraySpec
) -> np.ndarray:
    if theirs.categories:
        named, places, is_known = _renamed(data, name, ours, values, theirs)
        for place in np.unique(places[~is_known[places]])[:1].tolist():
            shown = ours.categories[place] if ours.categories else named[place]
            raise _mismatch(data, f"it has the action {shown!r:.40}, which the agent has not")
        return as_places(as_served(theirs), named)[places]
    values = _cast(data, theirs, _numbers(data, name, ours, values), name)
    if theirs.dtype.kind == "f":
        slack = _ROUNDING * np.nan_to_num(theirs.maximum.astype(float) - theirs.minimum, posinf=0)
        if (
            is_outside := (values < theirs.minimum - slack) | (values > theirs.maximum + slack)
        ).any():
            raise _mismatch(data, f"`{name}` must be {theirs}, and is {values[is_outside][0]:g}")
    return values


def _renamed(
    data: Dataset, name: str, ours: ArraySpec, values: np.ndarray, theirs: ArraySpec
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns our categories as the policy takes them, each row's place, and which it knows."""
    is_text = as_served(theirs).is_text
    if ours.categories:
        names, places = [*map(str, ours.categories), "\0"], values
    else:
        found, places = np.unique(values, return_inverse=True)
        is_exact = ours.dtype.kind in "iu" or (
            not is_text and (np.abs(found) < _LARGEST_EXACT).all() and (found % 1 == 0).all()
        )
        if not is_exact:
            raise ValueError(
                f"`{name}` is a category for the policy, and has been read from {data.name} as "
                "numbers. Name its column in `categorical`."
            )
        names = [str(int(x)) for x in found]
    known = {str(x): x for x in theirs.categories}
    named = [known.get(x, x if is_text else _NO_ID) for x in names]
    is_known = np.array([x in known for x in names])
    return np.array(named, object if is_text else np.int64), places, is_known


def _numbers(data: Dataset, name: str, ours: ArraySpec, values: np.ndarray) -> np.ndarray:
    if not ours.categories:
        return values
    try:
        return np.array([math.nan if x == "" else float(x) for x in ours.categories])[values]
    except ValueError:
        raise _mismatch(
            data, f"`{name}` is {as_served(ours)}, and the policy takes numbers"
        ) from None


def _cast(data: Dataset, spec: ArraySpec, values: np.ndarray, name: str) -> np.ndarray:
    try:
        return cast_batch(spec, values, name)
    except ValueError as error:
        raise _mismatch(data, str(error)) from None


def _mismatch(data: Dataset, problem: str) -> ValueError:
    return ValueError(
        f"{data.name} does not match the policy: {problem}. Read the columns that the policy was "
        "made for, or make a new agent for this data."
    )
