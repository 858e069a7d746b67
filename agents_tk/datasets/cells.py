"""What the cells of a column mean: numbers, flags or categories."""

import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from agents_tk.core.specs import MAX_CATEGORIES
from agents_tk.datasets import numerals
from agents_tk.datasets.table import Key, Table
from exporters.formats.arrays import LARGEST_FLOAT
from exporters.formats.specs import ArraySpec

_ID = r"^(0|-?[1-9]\d{0,17})(\.0+)?$"
_CELLS_TO_JUDGE_BY = 2**16
_RARE = 0.1


def numbers(table: Table, key: Key, dtype: Any = np.float32) -> np.ndarray:
    """Returns a column's numbers, with NaN for a missing one. Any other cell is an error."""
    _require_one_currency(table, key)
    parts, start = [], 0
    for part in table.parts[key]:
        if isinstance(part, pa.Array):
            part = _parsed(table, key, part, start)
        with np.errstate(over="ignore"):
            parts.append(part.astype(dtype, copy=False))
        if parts[-1].shape[1:] != parts[0].shape[1:]:
            raise table.fault(key, start, "its list is empty, or not as long as those before.")
        start += len(part)
    values = np.concatenate(parts)
    if (is_huge := np.abs(values) >= LARGEST_FLOAT).any():
        place = tuple(np.argwhere(is_huge)[0])
        raise table.fault(
            key,
            int(place[0]),
            f"{values[place]:g} is over {LARGEST_FLOAT:g} in size. Scale it down, or if it is an "
            "id, name the column in `categorical`.",
        )
    return values


def _require_one_currency(table: Table, key: Key) -> None:
    """Over the whole column, which may come from several files."""
    currency, start = "", 0
    for part in table.parts[key]:
        if isinstance(part, pa.Array) and not part.type.num_fields:
            signs = numerals.currencies(texts := part.cast(pa.string()))
            currency = currency or "".join(signs.drop_null()[:1].to_pylist())
            for row in np.flatnonzero(pc.not_equal(signs, currency).fill_null(False))[:1].tolist():
                problem = f"{texts[row].as_py()!r:.60} is in another currency than those above."
                raise table.fault(key, start + row, f"{problem} Convert it.")
        start += len(part)


def _parsed(table: Table, key: Key, part: Any, start: int) -> np.ndarray:
    if part.type.num_fields:
        return table.array(key, part, start)
    texts = part.cast(pa.string())
    source = table.source_of(start)
    is_plain = table.decimal == "." or not source.has_commas_free
    if table.decimal != "," and (values := numerals.plain(texts, not is_plain)) is not None:
        return values
    if not (mark := table.decimal_mark(texts, source)):
        for row in np.flatnonzero(numerals.ambiguous(texts, source.has_commas_free))[:1].tolist():
            problem = (
                f"{texts[row].as_py()!r} may have a decimal mark, or a separator of thousands. "
                'Give the mark, as `decimal="."` or `decimal=","`.'
            )
            raise table.fault(key, start + row, problem)
    values, is_bad = numerals.parse(texts, mark or ".")
    for row in np.flatnonzero(is_bad)[:1].tolist():
        fix = ", or name the column in `categorical`" * (
            key.role in ("observation", "action", "arms")
        )
        problem = f"{texts[row].as_py()!r:.60} is not a number like the others. Correct it{fix}."
        raise table.fault(key, start + row, problem)
    return values


def flags(table: Table, key: Key) -> np.ndarray:
    """Returns a column of true and false, or of 1 and 0. An empty cell is false."""
    values = np.nan_to_num(numbers(table, key))
    for row in np.flatnonzero((values != 0) & (values != 1))[:1].tolist():
        raise table.fault(key, row, f"it must be true or false, or 1 or 0, and is {values[row]:g}.")
    return values == 1


def distinct(texts: Any) -> tuple[Any, np.ndarray]:
    """Returns the texts that there are, in the order of their first rows, and each row's place."""
    found = pc.unique(texts)
    return found, pc.index_in(texts, found).to_numpy()


def names_of(table: Table, key: Key, found: Any, codes: np.ndarray, is_declared: bool) -> list[Any]:
    """Returns the distinct texts of a category, as ids if all are whole numbers."""
    if len(found) > MAX_CATEGORIES - 1:
        raise ValueError(
            f"The column {key.name!r} of {table.name} has {len(found):,} categories, and the limit "
            f"is {MAX_CATEGORIES - 1:,}. Leave it out, or join the rare ones into one."
        )
    names = found.to_pylist()
    if not _has_strings(table, key) and numerals.matching(found, f"^$|{_ID}").all():
        ids = [name.partition(".")[0] for name in names]
        return ids if "" in ids else list(map(int, ids))
    spellings: dict[str, str] = {}
    for place, name in enumerate(() if is_declared else names):
        plain = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
        if (other := spellings.setdefault(plain, name)) != name:
            problem = (
                f"{name!a:.60} is also spelt {other!a:.60}. Spell them alike, or if they differ, "
                "name the column in `categorical`."
            )
            raise table.fault(key, int(np.argmax(codes == place)), problem)
    return names


def refuse_strays(table: Table, key: Key, found: Any, codes: np.ndarray) -> None:
    """Raises if a few cells would turn a column of ids into one of text."""
    is_stray = ~numerals.matching(found, r"^-?\d+$")[codes]
    if not _has_strings(table, key) and 0 < is_stray.mean() < _RARE:
        row = int(is_stray.argmax())
        problem = (
            f"{found[int(codes[row])].as_py()!r:.60} is not an id like the others. Correct it, or "
            "name the column in `categorical`."
        )
        raise table.fault(key, row, problem)


def in_order(names: list[Any], codes: np.ndarray) -> tuple[tuple[Any, ...], np.ndarray]:
    """Returns the categories, sorted so that the rows' order is no matter, and their places."""
    categories = tuple(sorted(set(names)))
    places = {name: place for place, name in enumerate(categories)}
    return categories, np.array([places[name] for name in names], np.int64)[codes]


def observed(table: Table, key: Key, kind: str | None) -> tuple[ArraySpec, np.ndarray]:
    """Returns a column of an observation. `kind` is "numeric" or "categorical", if it is given."""
    parts, is_declared = table.parts[key], kind == "categorical" or _is_declared(table, key)
    kind = kind or ("categorical" if is_declared else _kind(table, key))
    if kind == "categorical":
        found, codes = distinct(table.texts(key))
        categories, codes = in_order(names_of(table, key, found, codes, is_declared), codes)
        # The place after the last is that of any category that the log has not had.
        return ArraySpec((), "int64", 0, len(categories), True, categories=categories), codes
    values = numbers(table, key)
    parts.clear()
    if not (is_missing := np.isnan(values)).any():
        return (
            (ArraySpec((), bool), values == 1)
            if kind == "flags"
            else (ArraySpec(values.shape[1:]), values)
        )
    if is_missing.all():
        raise ValueError(f"The column {key.name!r} of {table.name} is empty. Leave it out.")
    return ArraySpec(values.shape[1:], fill=float(np.median(values[~is_missing]))), values


def holds_quantities(table: Table, key: Key) -> bool:
    """Whether a column of actions has lists, or numbers that are not all whole."""
    if any(x.type.num_fields for x in table.parts[key]):
        return True
    found = pc.unique(table.texts(key))
    found = found.filter(~numerals.gaps(found))
    if _has_strings(table, key) or _is_declared(table, key) or not len(found):
        return False
    is_code = numerals.matching(found, _ID) | numerals.matching(found, r"^\d+$")
    looks_so = numerals.matching(found, numerals.LOOKS_LIKE_A_NUMBER)
    return bool((looks_so & ~is_code).any() and looks_so.mean() > 0.5)


def _kind(table: Table, key: Key) -> str:
    """Goes by most of the cells, so that a stray one is an error, and makes no category."""
    parts = table.parts[key]
    written = [x for x in parts if isinstance(x, pa.Array)]
    if not written:
        return "flags" if all(x.dtype == bool for x in parts) else "numeric"
    share = max(1, _CELLS_TO_JUDGE_BY // len(written))
    texts = pa.concat_arrays([x[:share].cast(pa.string()) for x in written])
    texts = texts.filter(~numerals.gaps(texts))
    if not len(texts):
        return "categorical" if _has_strings(table, key) else "numeric"
    if numerals.matching(texts, "(?i)^(true|false)$").all():
        return "flags"
    if (is_date := numerals.matching(texts, numerals.LOOKS_LIKE_A_DATE)).mean() > 0.5:
        raise ValueError(
            f"The column {key.name!r} of {table.name} holds dates or times, such as "
            f"{texts[int(is_date.argmax())].as_py()!r}, which will never come again. Give a number "
            "such as the weekday in its place, or name it in `categorical`."
        )
    looks_so = numerals.matching(texts, numerals.LOOKS_LIKE_A_NUMBER)
    plain = sum(
        np.count_nonzero(x[:share] == x[:share]) for x in parts if isinstance(x, np.ndarray)
    )
    if looks_so.sum() + plain <= (len(texts) + plain) / 2:
        return "categorical"
    if any(numerals.matching(x.cast(pa.string()), r"^0\d+$").any() for x in written):
        return "categorical"
    if _has_strings(table, key) and numerals.matching(texts.filter(looks_so), r"^\d+$").all():
        raise ValueError(
            f"The column {key.name!r} of {table.name} has whole numbers as strings, such as "
            f"{texts[int(looks_so.argmax())].as_py()!r}. Name it in `categorical` or in `numeric`."
        )
    return "numeric"


def _has_strings(table: Table, key: Key) -> bool:
    """Whether a typed source says that it is text."""
    return any(
        getattr(x, "value_type", x) in (pa.string(), pa.large_string()) for x in table.types[key]
    )


def _is_declared(table: Table, key: Key) -> bool:
    """Whether a DataFrame calls it a category, or a served policy has taken it as one."""
    types = table.types[key]
    is_code = any(x == pa.string() or pa.types.is_integer(x) for x in types)
    return any(map(pa.types.is_dictionary, types)) or (is_code and table.is_served)
