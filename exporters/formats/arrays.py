"""Turning values from outside into arrays that fit their specs, or saying why they do not."""

import dataclasses
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exporters.formats.specs import ArraySpec, Nest

# Sums of squares of larger numbers would overflow float32, and poison running statistics.
LARGEST_FLOAT = 1e15
_LARGEST_FLOAT32 = np.float32(LARGEST_FLOAT)
MASK_KEY = "action_mask"


class RowError(ValueError):
    """A bad value, and the row of its batch that holds it."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


def as_numbers(value: Any, name: str) -> np.ndarray:
    """Returns `value` as a numeric array of its own dtype."""
    try:
        array = np.asarray(value)
    except ValueError:
        array = None
    if array is None or array.dtype.kind not in "fiub":
        raise ValueError(f"`{name}` must be an array of numbers. Received: {reprlib.repr(value)}")
    return array


def as_values(spec: ArraySpec, value: Any, name: str) -> np.ndarray:
    """Is `as_numbers`, or for text an array of strings. None is missing, where that may be."""
    if spec.is_text:
        items = np.array(value, object)
        texts = [_text(item, spec, name) for item in items.flat]
        return np.array(texts, object).reshape(items.shape)
    if spec.fill is not None and np.asarray(value).dtype == object:
        items = np.array(value, object)
        value = np.where(items == None, np.nan, items).tolist()  # noqa: E711
    return as_numbers(value, name)


def _text(item: Any, spec: ArraySpec, name: str) -> str:
    if isinstance(item, str | bytes):
        return item.decode() if isinstance(item, bytes) else str(item)
    if item is None or (isinstance(item, float) and item != item):  # NaN, as pandas has it.
        return ""
    raise ValueError(f"`{name}` is {spec}, so give it as a string. Received: {reprlib.repr(item)}")


def decoded(batch: np.ndarray) -> np.ndarray:
    """Returns an answer with strings for the bytes that TensorFlow gives."""
    return as_values(ArraySpec((), object), batch, "") if batch.dtype == object else batch


def as_places(spec: ArraySpec, batch: np.ndarray) -> np.ndarray:
    """Returns the numbers that a network reads: a category's place, and `fill` for a gap.

    A category that is not known has the place after the last.
    """
    if spec.categories and not spec.categorical:
        places = {category: place for place, category in enumerate(spec.categories)}
        found = [places.get(x, len(places)) for x in batch.ravel().tolist()]
        return np.array(found, np.int64).reshape(batch.shape)
    if spec.fill is None:
        return batch
    return np.where(np.isnan(batch), batch.dtype.type(spec.fill), batch)


def from_places(spec: ArraySpec, places: np.ndarray) -> np.ndarray:
    """Returns the categories at these places. The last stands in for one that is not known."""
    if not spec.categories:
        return places
    dtype = object if isinstance(spec.categories[0], str) else np.int64
    return np.array(spec.categories, dtype).take(places, mode="clip")


def squeezed(shape: Sequence[int]) -> list[int]:
    """Returns a shape without its axes of size 1."""
    return [size for size in shape if size != 1]


def is_same_layout(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Whether two shapes differ only by axes of size 1, so that one can be read as the other."""
    return squeezed(shape) == squeezed(other)


def as_observed(spec: ArraySpec) -> ArraySpec:
    """Returns what an observation is held to. Only a category must keep to its bounds."""
    if spec.categorical or spec.dtype.kind not in "iu":
        return spec
    return dataclasses.replace(spec, minimum=None, maximum=None)


def cast_batch(spec: ArraySpec, batch: np.ndarray, name: str) -> np.ndarray:
    """Returns a copy of `batch` in the spec's dtype, if its shape and values allow that.

    Floats must be finite. They may pass their bounds, as those of many real envs do a little.
    """
    if batch.ndim == 0 or batch.shape[1:] != spec.shape:
        if batch.ndim == 0 or not is_same_layout(batch.shape[1:], spec.shape):
            raise RowError(
                f"`{name}` must have shape {spec.shape}. Received: shape {batch.shape[1:]}"
            )
        batch = batch.reshape(len(batch), *spec.shape)
    if spec.dtype.kind == "f":
        good = np.abs(batch) < _LARGEST_FLOAT32
        good = good if spec.fill is None else good | np.isnan(batch)
    elif batch.dtype == spec.dtype and not spec.bounded:
        return batch.copy()
    else:
        good = (batch >= spec.minimum) & (batch <= spec.maximum)
        if batch.dtype.kind == "f":
            good &= batch == np.floor(batch)
    if np.count_nonzero(good) < good.size:  # Several times quicker than `all` on a small array.
        index = tuple(np.argwhere(~good)[0])
        raise RowError(f"`{name}` must be {requirement(spec)}. Received: {batch[index]}", index[0])
    return batch.astype(spec.dtype)


def requirement(spec: ArraySpec) -> str:
    """Says which values `cast_batch` accepts."""
    return f"finite (below {LARGEST_FLOAT:g} in size)" if spec.dtype.kind == "f" else str(spec)


def split_mask(observation: Any) -> tuple[Any, Any]:
    """Takes the action mask out of a dict observation. The mask is None if there is none."""
    if isinstance(observation, Mapping) and MASK_KEY in observation:
        rest = {key: value for key, value in observation.items() if key != MASK_KEY}
        # An observation cannot be empty, so a mask that is all there is stays in it.
        return rest or dict(observation), observation[MASK_KEY]
    return observation, None


def is_nested_mask(mask: Any) -> bool:
    """Whether a mask comes in parts, and is not one array or sequence of flags."""
    if _is_list(mask):
        # One that makes an array is laid out alike either way, and may be the rows of a batch.
        try:
            return np.asarray(list(mask)).dtype == object
        except ValueError:
            return True
    is_tuple = isinstance(mask, tuple) and not all(np.isscalar(item) for item in mask)
    return is_tuple or isinstance(mask, Mapping)


def _is_list(mask: Any) -> bool:
    is_boxed = isinstance(mask, np.ndarray) and mask.dtype == object and mask.ndim > 0
    return is_boxed or isinstance(mask, list)


def mask_parts(mask: Any, action: Nest) -> list[Any]:
    """Lists the arrays of a mask that may be nested like `action`, with None for a float Box."""
    if not is_nested_mask(mask):
        return [] if mask is None else [list(mask) if _is_list(mask) else mask]
    mask = tuple(mask) if _is_list(mask) else mask
    if isinstance(mask, Mapping) and isinstance(action, Mapping) and mask.keys() <= action.keys():
        pairs = [(mask[key], action[key]) for key in sorted(mask)]
    elif isinstance(mask, tuple) and isinstance(action, ArraySpec):
        pairs = [(item, action) for item in mask]
    elif isinstance(mask, tuple) and isinstance(action, tuple) and len(mask) == len(action):
        pairs = list(zip(mask, action, strict=True))
    else:
        raise ValueError(
            f"`{MASK_KEY}` must be one array, or be nested as the action is, which has "
            f"{_outline(action)}. Received: {_outline(mask)}"
        )
    return [part for pair in pairs for part in mask_parts(*pair)]


def _outline(nest: Nest) -> str:
    if isinstance(nest, Mapping):
        return f"the keys {list(nest)}"
    return f"a tuple of {len(nest)}" if isinstance(nest, tuple) else "one array"


def join_mask(mask: Any, action: Nest, batch_shape: tuple[int, ...]) -> np.ndarray:
    """Lays a mask's parts end to end, giving the shape `(*batch_shape, choices)`."""
    parts = [as_numbers(part, MASK_KEY) for part in mask_parts(mask, action)]
    if not parts or any(part.shape[: len(batch_shape)] != batch_shape for part in parts):
        shapes = [part.shape for part in parts]
        raise ValueError(
            f"`{MASK_KEY}` must have one row for each observation. Received: shapes {shapes}"
        )
    return np.concatenate([part.reshape(*batch_shape, -1) for part in parts], axis=-1)
