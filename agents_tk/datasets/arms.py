"""What a table says of its actions: which there are, which were on offer, and their features."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from agents_tk.core.specs import MAX_CATEGORIES
from agents_tk.datasets import cells
from agents_tk.datasets.columns import plain_name
from agents_tk.datasets.dataset import choice_names
from agents_tk.datasets.table import Key, Table
from exporters.formats.arrays import as_places
from exporters.formats.specs import ArraySpec

Kinds = Callable[[str], str | None]


@dataclasses.dataclass
class Offers:
    """A column of masks, as the names that it has, and which of them each row lists."""

    names: list[str]
    rows: np.ndarray
    codes: np.ndarray

    @classmethod
    def read(cls, table: Table, key: Key) -> "Offers":
        """Takes text such as `a|b|c`, lists of names, or lists with a flag for each id from 0."""
        rows, names, start = [], [], 0
        for part in table.parts[key]:
            lists = part if part.type.num_fields else pc.split_pattern_regex(part, r"\s*\|\s*")
            owners, items = np.asarray(pc.list_parent_indices(lists)), lists.flatten()
            items = items.cast(pa.string()).fill_null("")
            if _are_flags(lists, items):
                is_on = np.asarray(pc.is_in(pc.utf8_lower(items), pa.array(["1", "true"])))
                places = np.arange(len(owners)) - np.searchsorted(owners, owners)
                owners, items = owners[is_on], pa.array(places[is_on]).cast(pa.string())
            is_named = np.asarray(pc.not_equal(items, ""))
            rows.append(start + owners[is_named])
            names.append(items.filter(is_named))
            start += len(part)
        found, codes = cells.distinct(pa.chunked_array(names, pa.string()))
        return cls(found.to_pylist(), np.concatenate(rows), codes)

    def masks(self, table: Table, key: Key, spec: ArraySpec, action: np.ndarray) -> np.ndarray:
        """Returns `[rows, choices]` flags. Each row must offer the action that it has taken."""
        places = choice_names(spec)
        table.require_room(table.rows, len(places))
        masks = np.zeros((table.rows, len(places)), bool)
        masks[self.rows, np.array(_places(spec, self.names), int)[self.codes]] = True
        for row in np.flatnonzero(~masks[np.arange(table.rows), action])[:1].tolist():
            problem = (
                f"it does not list the row's own action, {places[action[row]]!r}. List every "
                "action that was on offer, as in a|b|c."
            )
            raise table.fault(key, row, problem)
        return masks


def _are_flags(lists: Any, items: Any) -> bool:
    """Lists of 0 and 1 are ids only if they read so: as `0`, `1` and `0|1` do."""
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
    if pa.types.is_boolean(lists.type.value_type):
        return True
    if np.ptp(lengths) or lengths[0] < 2 or {*pc.unique(items).to_pylist()} - {"0", "1"}:
        return False
    return items.to_pylist() != ["0", "1"] * len(lengths)


def _places(spec: ArraySpec, names: Sequence[str]) -> list[int]:
    """An id may be written as `3.0`."""
    places = {name: place for place, name in enumerate(choice_names(spec))}
    return [places[x if x in places else x.partition(".")[0]] for x in names]


def read_action(
    table: Table, key: Key, kind: str | None, others: Sequence[str] = ()
) -> tuple[ArraySpec, np.ndarray]:
    """Returns a column of actions. `others` are choices that it may never have taken."""
    if kind == "numeric" or (kind is None and cells.holds_quantities(table, key)):
        values = cells.numbers(table, key)
        for row in np.argwhere(np.isnan(values))[:1, 0].tolist():
            raise table.fault(key, row, "the action is missing. Fill it in, or remove the row.")
        # A list of integers is several choices, as of a MultiDiscrete space.
        items = [getattr(x, "value_type", pa.null()) for x in table.types[key]] or [pa.null()]
        is_choice = (
            not kind and all(map(pa.types.is_integer, items)) and np.ptp(values) < MAX_CATEGORIES
        )
        values = values.astype(np.int64) if is_choice else values
        return ArraySpec(
            values.shape[1:], values.dtype, values.min(0), values.max(0), bool(is_choice)
        ), values
    texts = table.texts(key)
    for row in np.flatnonzero(pc.equal(texts, ""))[:1].tolist():
        raise table.fault(key, row, "the action is missing. Fill it in, or remove the row.")
    found, codes = cells.distinct(pa.chunked_array([*texts.chunks, pa.array(others, pa.string())]))
    names = cells.names_of(table, key, found, codes[: table.rows], kind is not None)
    if kind is None and isinstance(names[0], str):
        cells.refuse_strays(table, key, found, codes[: table.rows])
    categories, codes = cells.in_order(names, codes[: table.rows])
    last = len(categories) - 1
    # Ids from 0 are an ordinary Discrete space, and so suit an env.
    own = () if categories == tuple(range(last + 1)) else categories
    return ArraySpec((), "int64", 0, last, True, categories=own), codes


def per_arm(
    table: Table, patterns: Sequence[str], keys: Sequence[Key], spec: ArraySpec
) -> np.ndarray:
    """Returns `[rows, choices, patterns]` from columns whose `*` is each action's name."""
    by_name = {plain_name(key.name): key for key in keys}
    values = np.empty((table.rows, len(names := choice_names(spec)), len(patterns)), np.float32)
    for (arm, name), (index, pattern) in itertools.product(enumerate(names), enumerate(patterns)):
        wanted = pattern.replace("*", name)
        if (key := by_name.get(plain_name(wanted))) is None:
            raise ValueError(
                f"{table.name} has no column {wanted!r}, which `per_arm` needs for the "
                f"action {name!r}."
            )
        values[:, arm, index] = cells.numbers(table, key)
        table.parts[key].clear()
        for row in np.flatnonzero(np.isnan(values[:, arm, index]))[:1].tolist():
            raise table.fault(
                key, row, "a number is missing. For an arm not on offer, any will do."
            )
    return values


def arm_names(table: Table, key: Key) -> list[str]:
    """Returns the actions that a table of arms has a row for."""
    names, seen = table.texts(key).to_pylist(), set()
    for row, name in enumerate(names):
        if name in seen or not name:
            raise table.fault(key, row, "each row must name an action, and no other row the same.")
        seen.add(name)
    return names


def arm_features(table: Table, key: Key, spec: ArraySpec, kinds: Kinds) -> ArraySpec:
    """Returns the features of each choice: numbers standardised, and categories one-hot."""
    rows = np.full(len(names := choice_names(spec)), -1)
    listed = arm_names(table, key)
    rows[_places(spec, listed)] = range(len(listed))
    if rows.min() < 0:
        raise ValueError(
            f"{table.name} has no row for the action {names[rows.argmin()]!r}. Add one."
        )
    parts: list[Any] = []
    for other in sorted(table.parts.keys() - {key}, key=lambda x: plain_name(x.name)):
        leaf, values = cells.observed(table, other, kinds(other.name))
        values = as_places(leaf, values)[rows]
        if leaf.categories:
            # A category that one arm alone has, such as its title, says no more than its name.
            shared = np.flatnonzero(np.bincount(values) > 1)
            parts.append(values[:, None] == shared)
        else:
            values = values.reshape(len(values), -1).astype(float)
            parts.append((values - values.mean(0)) / np.where(values.std(0), values.std(0), 1))
    if not sum(x.shape[1] for x in parts):
        raise ValueError(
            f"{table.name} has no feature that two actions could share. Leave `arms` out."
        )
    features = np.hstack(parts)
    return ArraySpec(features.shape, "float32", features, features)
