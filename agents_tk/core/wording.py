"""Numbers and tables for people to read."""

import math
from collections.abc import Sequence


def number(value: float, sign: str = "", is_fine: bool = False) -> str:
    """Gives two decimals, or three significant digits under 0.1. If it `is_fine`, under 1."""
    if math.isnan(value):
        return "-"
    return format(value, f"{sign}.3g" if 0 < abs(value) < (1 if is_fine else 0.1) else f"{sign}.2f")


def interval(low: float, high: float, is_fine: bool = False) -> str:
    """Gives both ends."""
    return " to ".join(number(end, "", is_fine) for end in (low, high))


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligns the first column to the left, and the others to the right."""
    first, *rest = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], rest)]) for row in rows
    )
