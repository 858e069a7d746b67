"""Descriptions of arrays, and of the nests of arrays that a policy takes and returns."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

# Plain dicts and tuples to any depth. Dicts flatten in sorted key order. `()` is an absent part.
Nest: TypeAlias = Any
# The metadata of a spec's field that is stored only if it is there.
OPTIONAL = {"is_optional": True}
_SHOWN_CATEGORIES = 4


@dataclasses.dataclass(frozen=True, eq=False)
class ArraySpec:
    """Describes one array by its shape, dtype and bounds, without the batch dimension.

    Attributes:
        shape: The size of each axis. A scalar has the shape `()`.
        dtype: A NumPy dtype or its name. Use `object` for text.
        minimum: The lower bound, as one number or as one for each element. The default is the
            lowest value of the dtype, which is minus infinity for floats.
        maximum: The upper bound, in the same form. The default is the highest value of the dtype.
        categorical: Whether the integers stand for categories, not quantities. An export
            rejects an integer observation outside its bounds only if this is True.
        name: The array's name for programs written for TF-Agents. By default, an export names it
            after its path. Two specs that differ only in name are equal.
        categories: The known values of a column of texts or ids. If `categorical` is True, the
            array holds indices into this tuple. Otherwise it holds the texts or ids themselves.
        fill: The number that replaces a missing value, which is given as NaN. If `fill` is None,
            missing values are not allowed.

    Example:
        >>> spec = exporters.ArraySpec((2,), "float32", minimum=-1, maximum=1)
        >>> print(spec)
        float32[2] in -1 to 1
        >>> spec.shape, spec.bounded
        ((2,), True)
    """

    shape: tuple[int, ...]
    dtype: Any = "float32"
    minimum: Any = None
    maximum: Any = None
    categorical: bool = False
    name: str | None = None
    categories: tuple[Any, ...] = ()
    fill: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(int(size) for size in self.shape))
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        object.__setattr__(self, "categories", tuple(self.categories))
        for name, widest in zip(("minimum", "maximum"), _dtype_range(self.dtype), strict=True):
            given = getattr(self, name)
            bound = np.array(widest if given is None else given, self.dtype)
            bound = np.broadcast_to(bound, self.shape)
            # One number stands for a uniform bound, which keeps an image's spec small.
            uniform = bound.size > 0 and (bound == bound.flat[0]).all()
            object.__setattr__(
                self, name, np.array(bound.flat[0] if uniform else bound, self.dtype)
            )

    @functools.cached_property
    def bounded(self) -> bool:
        """Whether the bounds are narrower than the range of the dtype."""
        low, high = _dtype_range(self.dtype)
        return bool((self.minimum != low).any() or (self.maximum != high).any())

    @property
    def is_text(self) -> bool:
        """Whether the array holds strings."""
        return self.dtype.kind == "O"

    def __eq__(self, other: object) -> bool:
        unnamed = {"name": None}
        return (
            isinstance(other, ArraySpec) and self.to_json() | unnamed == other.to_json() | unnamed
        )

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __str__(self) -> str:
        kind = f"{'text' if self.is_text else self.dtype}{list(self.shape)}"
        if self.categories:
            rest = len(self.categories) - _SHOWN_CATEGORIES
            shown = ", ".join(f"{x!r:.40}" for x in self.categories[:_SHOWN_CATEGORIES])
            return f"{kind} for {shown}" + f" and {rest:,} more" * (rest > 0)
        bounds = " to ".join(
            np.array2string(
                bound.ravel() if bound.ndim else bound,
                threshold=8,
                separator=", ",
                formatter={"float_kind": lambda x: str(x).removesuffix(".0")},
            )
            for bound in (self.minimum, self.maximum)
        )
        kind += "" if self.dtype.kind in "bO" else f" in {bounds}"
        return kind if self.fill is None else f"{kind}, or missing for {self.fill:g}"

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """Returns floats in this dtype. For integers they are rounded, and kept in bounds."""
        is_float = self.dtype.kind == "f"
        values = values if is_float else values.round().clip(self.minimum, self.maximum)
        return values.astype(self.dtype)

    def to_json(self) -> dict[str, Any]:
        """Returns the constructor's arguments as plain values."""
        optional = {"name": self.name, "categories": list(self.categories), "fill": self.fill}
        return {
            "shape": list(self.shape),
            "dtype": self.dtype.name,
            "minimum": self.minimum.tolist(),
            "maximum": self.maximum.tolist(),
            "categorical": self.categorical,
        } | {key: x for key, x in optional.items() if x not in (None, "", [])}


@dataclasses.dataclass(frozen=True)
class PolicySpec:
    """Describes the inputs and outputs of a policy, without the batch dimension.

    A nest of specs is a single `exporters.ArraySpec`, or dicts and tuples of them to any depth.

    Attributes:
        observation: A nest of specs that describes one observation.
        action: A nest of specs that describes one action.
        action_mask: The spec of a one-dimensional boolean mask, or `()` if the policy takes none.
        state: A nest of specs for the recurrent state, or `()` for a policy without memory.

    Example:
        >>> spec = exporters.PolicySpec(
        ...     observation={"place": exporters.ArraySpec((2,)), "fuel": exporters.ArraySpec(())},
        ...     action=exporters.ArraySpec((), "int64", minimum=0, maximum=3),
        ... )
        >>> print(spec.action)
        int64[] in 0 to 3
        >>> spec.observation["place"].shape, spec.state
        ((2,), ())
    """

    observation: Nest
    action: Nest
    action_mask: Nest = ()
    state: Nest = ()


def spec_to_json(spec: Any) -> dict[str, Any]:
    """Returns a dataclass of nests, such as a `PolicySpec`, as plain values."""

    def encode(nest: Nest) -> dict[str, Any]:
        if isinstance(nest, Mapping):
            return {"keys": list(nest), "values": [encode(child) for child in nest.values()]}
        if isinstance(nest, tuple):
            return {"values": [encode(child) for child in nest]}
        return nest.to_json()

    return {
        field.name: encode(getattr(spec, field.name))
        for field in dataclasses.fields(spec)
        if getattr(spec, field.name) or field.metadata != OPTIONAL
    }


def nests_from_json(parts: Mapping[str, Any]) -> dict[str, Nest]:
    """Undoes `spec_to_json`, and returns the dataclass's arguments."""

    def decode(node: Mapping[str, Any]) -> Nest:
        if "values" not in node:
            return ArraySpec(**node)
        children = tuple(decode(child) for child in node["values"])
        return dict(zip(node["keys"], children, strict=True)) if "keys" in node else children

    return {part: decode(node) for part, node in parts.items()}


def _dtype_range(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype.kind == "f":
        return -np.inf, np.inf
    if dtype.kind == "b":
        return False, True
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    if dtype.kind == "O":
        return "", ""
    raise ValueError(f"An array must hold numbers, booleans or text. Received: dtype={dtype}")


def named_leaves(nest: Nest, name: str) -> list[tuple[str, Any]]:
    """Lists the leaves in flattening order, each with its path, such as `observation/arm/0`."""
    if isinstance(nest, Mapping):
        children = [(key, nest[key]) for key in sorted(nest)]
    elif isinstance(nest, tuple):
        children = list(enumerate(nest))
    else:
        return [(name, nest)]
    return [leaf for key, child in children for leaf in named_leaves(child, f"{name}/{key}")]


def pack(structure: Nest, leaves: Any) -> Nest:
    """Arranges leaves, given in flattening order, like `structure`."""
    remaining = iter(leaves)
    if isinstance(structure, ArraySpec):  # The usual case, and a check for a Mapping is slow.
        return next(remaining)
    if isinstance(structure, Mapping):
        return {key: pack(structure[key], remaining) for key in sorted(structure)}
    if isinstance(structure, list):
        return [pack(child, remaining) for child in structure]
    if isinstance(structure, tuple):
        return getattr(structure, "_make", tuple)([pack(child, remaining) for child in structure])
    return next(remaining)


def as_plain_nest(nest: Any, structure: Any = None) -> Nest:
    """Turns lists into tuples and named tuples into dicts, which keeps every path.

    It goes only as deep as `structure`, if there is one, so that a list may stand for an array.
    """
    structure = nest if structure is None else structure
    nest, structure = (x._asdict() if hasattr(x, "_asdict") else x for x in (nest, structure))
    if isinstance(structure, Mapping) and isinstance(nest, Mapping):
        return {key: as_plain_nest(child, structure.get(key)) for key, child in nest.items()}
    if isinstance(structure, list | tuple) and isinstance(nest, list | tuple):
        return tuple(map(as_plain_nest, nest, itertools.chain(structure, itertools.repeat(None))))
    return nest


def leaves_like(structure: Nest, value: Any, name: str, spare_keys: bool = False) -> list[Any]:
    """Flattens `value` only as deep as `structure`, so that a list may stand for an array.

    With `spare_keys`, a key that `structure` lacks is left out, and is no error.
    """
    if isinstance(structure, ArraySpec):
        return [value]
    if isinstance(structure, Mapping):
        keys = sorted(structure)
        if not isinstance(value, Mapping) or not (
            value.keys() >= structure.keys() if spare_keys else value.keys() == structure.keys()
        ):
            found = f"keys {list(value)}" if isinstance(value, Mapping) else type(value).__name__
            raise ValueError(f"`{name}` must be a dict with keys {keys}. Received: {found}")
    else:
        keys = list(range(len(structure)))
        sized = isinstance(value, tuple | list) or np.ndim(value) > 0
        if not sized or len(value) != len(keys):
            found = f"{len(value)} items" if sized else type(value).__name__
            raise ValueError(f"`{name}` must be a tuple of {len(keys)} items. Received: {found}")
    return [
        leaf
        for key in keys
        for leaf in leaves_like(structure[key], value[key], f"{name}/{key}", spare_keys)
    ]
