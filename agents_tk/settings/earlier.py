"""What a record from an earlier release means by the settings that it lacks."""

from collections.abc import Collection, Mapping
from typing import Any

# How agents and runs behaved before each of these settings existed.
_BEFORE = {
    "anneal_learning_rate": False,
    "correlated_steps": 0,
    "layer_normalization": False,
    "export": "last",
}


def as_stored(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Completes stored values, of the settings with these names, so that they mean the same."""
    return {name: x for name, x in _BEFORE.items() if name in names} | dict(values)
