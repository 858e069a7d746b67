"""From the columns of a table to steps."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from agents_tk.core.specs import PER_ARM, EnvSpec
from agents_tk.core.types import Nest
from agents_tk.datasets import arms, cells, columns, sources
from agents_tk.datasets.columns import DROP, Columns, plain_name
from agents_tk.datasets.dataset import NO_SUCCESSOR, Dataset, Steps, choice_names, rows_of
from agents_tk.datasets.decision_logs import DecisionLogs, is_decision_log
from agents_tk.datasets.origins import Origins
from agents_tk.datasets.sources import Source
from agents_tk.datasets.table import Key, Table
from exporters.formats.arrays import MASK_KEY
from exporters.formats.specs import ArraySpec

_OF_ONE_COLUMN = "reward", "propensity", "episode", "terminated", "truncated", MASK_KEY
# A probability that has been through float32, or an exponential, may pass 1 by this much.
_ROUNDING = 1e-5


def read_tables(given: Sequence[Any], wanted: Columns, arm_table: Any, name: str) -> Dataset:
    """Does the work of `read_dataset`, for tables."""
    try:
        return _Reader(_opened(given, wanted), wanted, arm_table).dataset(name)
    except pa.ArrowException as error:
        raise ValueError(f"{name} cannot be read: {str(error)[:300]}") from None
    finally:
        pa.default_memory_pool().release_unused()


def _opened(given: Sequence[Any], wanted: Columns) -> list[Source]:
    is_log = [isinstance(x, Path) and is_decision_log(x) for x in given]
    logs = [x for x, flag in zip(given, is_log, strict=True) if flag]
    if not all(is_log) and not (wanted.observation and wanted.action and wanted.reward):
        lacking = [x for x in ("observation", "action", "reward") if not getattr(wanted, x)]
        raise ValueError(
            f"Name the table's columns for {' and '.join(f'`{x}`' for x in lacking)}, as in "
            'observation=["age", "country"], action="item", reward="click". The command line has '
            "flags of these names."
        )
    if logs and wanted.per_arm and not all(is_log):
        raise ValueError(
            "A client's log does not say which arm each row of `per_arm` is for, so it cannot be "
            "joined to a table. Read the two apart, and `fit` one agent on each in turn."
        )
    names = [*wanted.observation, *wanted.action, wanted.reward or ""]
    tables = [_source(x, names) for x, flag in zip(given, is_log, strict=True) if not flag]
    return [*tables, *([DecisionLogs(logs)] if logs else [])]


def _source(given: Any, names: Sequence[str]) -> Source:
    if not isinstance(given, Path):
        return sources.Frame(given)
    if (suffix := columns.suffix_of(given)) in columns.SPREADSHEET_SUFFIXES:
        raise ValueError(
            f"'{given}' is a workbook. Save its sheet as \"CSV UTF-8\", and give that."
        )
    if suffix in columns.PARQUET_SUFFIXES:
        return sources.Parquet(given)
    return (
        sources.JsonLines(given) if suffix in columns.JSON_SUFFIXES else sources.Csv(given, names)
    )


class _Reader:
    def __init__(self, opened: list[Source], wanted: Columns, arm_table: Any) -> None:
        first = opened[0]
        self._given, self._arm_table = wanted, arm_table
        self._wanted = wanted = (
            first.own_columns(wanted) if isinstance(first, DecisionLogs) else wanted
        )
        self._single = {x: Key(x, name) for x in _OF_ONE_COLUMN if (name := getattr(wanted, x))}
        self._actions = [Key("action", name) for name in wanted.action]
        self._per_arm = [
            Key(PER_ARM, x) for name in wanted.per_arm for x in first.expand(PER_ARM, name)
        ]
        others = [*self._actions, *self._single.values(), *self._per_arm]
        self._observed = _observed_keys(first, wanted.observation, others)
        self._kinds: dict[str, str] = {}
        for kind in ("categorical", "numeric"):
            for name in getattr(wanted, kind):
                for found in first.expand(kind, name):
                    if self._kinds.setdefault(plain_name(found), kind) != kind:
                        raise ValueError(
                            f"{found!r} is in both `categorical` and `numeric`. Keep one."
                        )
        if arm_table is None:
            used = [plain_name(key.name) for key in (*self._observed, *self._actions)]
            for name in self._kinds.keys() - set(used) if not first.is_served else ():
                first.find(self._kinds[name], name)
        as_text = {*self._actions, *self._single.values()}
        as_text |= {key for key in self._observed if self._kind(key.name) == "categorical"}
        self._table = Table(opened, [*others, *self._observed], as_text, wanted.decimal)

    def dataset(self, name: str) -> Dataset:
        table = self._table
        reward, propensity = self._reward(), self._propensity()
        action_spec, action, mask, arm_features = self._read_actions()
        pairs = {
            key.name: cells.observed(table, key, self._kind(key.name)) for key in self._observed
        }
        if self._per_arm:
            values = arms.per_arm(table, self._wanted.per_arm, self._per_arm, action_spec)
            pairs[PER_ARM] = ArraySpec(values.shape[1:]), values
        observation_spec, observation = _nests(pairs)
        (only, (leaf, values)), *rest = pairs.items()
        if not rest and only != PER_ARM and (leaf.shape or only == "observation"):
            observation_spec, observation = leaf, values
        mask_spec = ArraySpec(mask.shape[1:], bool) if len(mask) else ()
        spec = EnvSpec(observation_spec, action_spec, mask_spec, arm_features)
        if propensity is not None and getattr(action_spec, "categorical", False):
            for row in np.flatnonzero(propensity > 1 + _ROUNDING)[:1].tolist():
                problem = (
                    f"{propensity[row]:g} is over 1. Give a probability, such as 0.25 for 25%."
                )
                raise table.fault(self._single["propensity"], row, problem)
        order, first, terminated = self._episodes()
        is_last = np.append(first[1:], True)
        is_kept = ~np.isnan(reward[order])
        if not is_kept.all():  # A whole episode goes, since its return is not known.
            is_kept = np.logical_and.reduceat(is_kept, np.flatnonzero(first))[first.cumsum() - 1]
            if not is_kept.any():
                raise ValueError(
                    f"Every episode of {table.name} lacks a reward, so nothing is left."
                )
            order, first, terminated, is_last = (
                x[is_kept] for x in (order, first, terminated, is_last)
            )
        by_row: Any = observation, mask, action, reward
        if not np.array_equal(order, np.arange(table.rows)):
            by_row = rows_of(by_row, order)
        following = np.where(is_last, NO_SUCCESSOR, np.arange(1, len(order) + 1))
        chances = None if propensity is None else propensity[order]
        steps = Steps._make((*by_row, chances, first, terminated, following))
        origins = Origins.of(spec, observation, action, table.sizes()).take(order)
        return Dataset(spec, name, self._recorded(pairs), steps, np.arange(len(order)), origins)

    def _kind(self, name: str) -> str | None:
        return self._kinds.get(plain_name(name))

    def _recorded(self, pairs: dict[str, Any]) -> dict[str, Any]:
        """Names each category, since the next log's cells might all pass for numbers."""
        kinds: dict[str, Any] = {"categorical": [], "numeric": []}
        for name in (key.name for key in (*self._observed, *self._actions)):
            is_category = name in pairs and pairs[name][0].categories
            if kind := self._kind(name) or ("categorical" if is_category else None):
                kinds[kind].append(name)
        own = {kind: tuple(names) for kind, names in kinds.items()}
        return dataclasses.replace(self._given, decimal=None, **own).given()  # type: ignore[arg-type]

    def _reward(self) -> np.ndarray:
        table, key, stand_in = self._table, self._single["reward"], self._wanted.missing_reward
        reward = self._one_number(key)
        if (is_missing := np.isnan(reward)).any() and stand_in is None:
            raise table.fault(
                key,
                int(is_missing.argmax()),
                f"the reward is missing, as in {is_missing.sum():,} of {table.rows:,} rows. If "
                "that means 0, give `missing_reward=0` or --missing-reward 0. If it is not known "
                f'yet, give "{DROP}" for the 0.',
            )
        return reward if stand_in in (None, DROP) else np.where(is_missing, stand_in, reward)

    def _propensity(self) -> np.ndarray | None:
        if not (key := self._single.get("propensity")):
            return None
        values = self._one_number(key)
        if self._table.is_served and np.isnan(values).any():  # Not every export can tell.
            return None
        for row in np.flatnonzero(~(values > 0))[:1].tolist():
            found = "missing" if np.isnan(values[row]) else f"{values[row]:g}"
            problem = (
                f"it is {found}, and an action that was taken had a chance above 0. Give that."
            )
            raise self._table.fault(key, row, problem)
        return values

    def _one_number(self, key: Key) -> np.ndarray:
        if (values := cells.numbers(self._table, key, float)).ndim > 1:
            raise self._table.fault(key, 0, "it must be one number, and is a list.")
        return values

    def _read_actions(self) -> tuple[Nest, Nest, Any, Nest]:
        """Returns their spec, the actions, any masks, and any spec of the arms' features."""
        table, mask_key, (key, *more) = self._table, self._single.get(MASK_KEY), self._actions
        offers = arms.Offers.read(table, mask_key) if mask_key else None
        arm_table, arm_key = self._open_arms()
        others = [
            *(offers.names if offers else ()),
            *(arms.arm_names(arm_table, arm_key) if arm_table else ()),
        ]
        pairs = {
            x.name: arms.read_action(table, x, self._kind(x.name), others) for x in self._actions
        }
        spec, action = _nests(pairs) if more else pairs[key.name]
        if (offers or arm_table or self._per_arm) and (more or not choice_names(spec)):
            raise ValueError(
                "`action_mask`, `per_arm` and `arms` need one column of actions that are "
                "categories. Join the columns into one, or name it in `categorical`."
            )
        mask = offers.masks(table, mask_key, spec, action) if offers and mask_key else ()
        features = arms.arm_features(arm_table, arm_key, spec, self._kind) if arm_table else ()
        return spec, action, mask, features

    def _open_arms(self) -> tuple[Table | None, Key]:
        name = (self._given.action or self._wanted.action)[0]
        if self._arm_table is None:
            return None, Key("action", name)
        source, key = _source(self._arm_table, [name]), Key("action", name)
        # A column with no name is the index that pandas has written.
        names = [x for x in source.header if x.strip() and x != source.find(*key)]
        return Table(
            [source], [key, *(Key("arms", x) for x in names)], {key}, self._wanted.decimal
        ), key

    def _episodes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the order of the rows, and in that order the first and the terminal ones."""
        table, key = self._table, self._single.get("episode")
        ends = {
            x: cells.flags(table, self._single[x])
            for x in ("terminated", "truncated")
            if x in self._single
        }
        order, ended = (
            np.arange(table.rows),
            functools.reduce(np.logical_or, ends.values(), np.zeros(table.rows, bool)),
        )
        first = np.append(True, ended[:-1]) if ends else np.ones(table.rows, bool)
        if key:
            found, codes = cells.distinct(table.texts(key))
            for place in np.flatnonzero(np.asarray(pa.compute.equal(found, ""))).tolist():
                raise table.fault(key, int(np.argmax(codes == place)), "the episode is missing.")
            order = np.argsort(codes, kind="stable")
            first = np.append(True, np.diff(codes[order]) != 0)
            is_after_end = np.append(False, ended[order][:-1]) & ~first
            # A client may pass its state on into the next episode.
            for place in np.flatnonzero(is_after_end & (not table.is_served))[:1].tolist():
                problem = (
                    "this episode has ended in an earlier row. Put the rows in their order in time."
                )
                raise table.fault(key, int(order[place]), problem)
            first |= is_after_end
        is_last = np.append(first[1:], True)
        if first.all():
            return order, first, first
        return (
            order,
            first,
            ends["terminated"][order] if "terminated" in ends else is_last & ~ended[order],
        )


def _observed_keys(source: Source, wanted: Sequence[str], others: Sequence[Key]) -> list[Key]:
    """A pattern leaves out the columns that have another role. To name one would be a leak."""
    taken = (
        {}
        if source.is_served
        else {plain_name(x.name): x.role for x in others if x.role != "episode"}
    )
    keys: dict[str, Key] = {}
    for pattern in wanted:
        for name in source.expand("observation", pattern):
            role = taken.get(plain_name(name))
            if name == MASK_KEY or (role and name == pattern):
                raise ValueError(
                    f"{name!r} is the `{role or MASK_KEY}`, so the policy cannot see it. Leave it "
                    "out of `observation`."
                )
            is_episode = name != pattern and any(
                plain_name(x.name) == plain_name(name) for x in others
            )
            if not (role or (is_episode and not source.is_served)):
                keys.setdefault(plain_name(name), Key("observation", name))
    if not keys:
        raise ValueError(f"`observation` leaves no column of {source.name} for the policy to see.")
    return list(keys.values())


def _nests(pairs: dict[str, tuple[ArraySpec, np.ndarray]]) -> tuple[Nest, Nest]:
    """They keep the user's order, in which they may be laid end to end for an env."""
    return {name: x for name, (x, _) in pairs.items()}, {name: x for name, (_, x) in pairs.items()}
