"""Keeping a bad input, or a network that gives NaN, from getting an ordinary action.

A graph does so twice over. It asserts, which is how TensorFlow and its servers refuse a request.
It also marks the row's action, since LiteRT, ONNX and XLA drop every assertion.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from exporters.formats.arrays import LARGEST_FLOAT
from exporters.formats.specs import ArraySpec


def screen(spec: ArraySpec, tensor: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Returns a batch that is safe to look up, and which rows `arrays.cast_batch` would accept.

    The second is None if the spec allows every value.
    """
    if spec.dtype.kind == "f":
        sizes = tf.abs(tf.cast(tensor, tf.float32))
        sizes = sizes if spec.fill is None else tf.where(tf.math.is_nan(sizes), 0.0, sizes)
        return tensor, whole_rows(sizes < LARGEST_FLOAT)
    if spec.dtype.kind == "b" or not spec.bounded:
        return tensor, None
    wide = _widened(spec.dtype)
    values = tf.cast(tensor, wide)
    inside = tf.minimum(tf.maximum(values, spec.minimum.astype(wide)), spec.maximum.astype(wide))
    return tf.cast(inside, spec.dtype), whole_rows(tf.equal(inside, values))


def sound_rows(scores: Sequence[tf.Tensor]) -> tf.Tensor | None:
    """Returns which rows have no NaN and no infinity. A logit of minus infinity is a fair one."""
    return every([whole_rows(tf.cast(x, tf.float32) < np.inf) for x in scores])


def whole_rows(flags: tf.Tensor) -> tf.Tensor:
    """Returns which rows are true throughout."""
    axes = list(range(1, flags.shape.rank))
    return tf.reduce_all(flags, axes) if axes else flags


def every(flags: Sequence[tf.Tensor | None]) -> tf.Tensor | None:
    """Returns where all the flags hold, or None if there are none."""
    given = [flag for flag in flags if flag is not None]
    return functools.reduce(tf.logical_and, given) if given else None


def marker(spec: ArraySpec) -> np.ndarray | None:
    """Returns a value outside an action's space, or None if its dtype has none to spare."""
    if spec.dtype.kind == "f":
        return np.array(np.nan, spec.dtype)
    if spec.dtype.kind == "b":
        return None
    if spec.is_text:
        return np.array("", object)
    limits, low, high = np.iinfo(spec.dtype), int(spec.minimum.min()), int(spec.maximum.max())
    if low > limits.min:
        return np.array(low - 1, spec.dtype)
    if high < limits.max:
        return np.array(high + 1, spec.dtype)
    # The limit of a wide dtype is a stand-in for infinity, which no policy chooses.
    return np.array(limits.min, spec.dtype) if limits.min <= -(2**31) else None


def keep_rows(good: tf.Tensor, tensor: tf.Tensor, other: Any) -> tf.Tensor:
    """Returns the good rows of `tensor`, and `other` in the rest."""
    dtype = np.dtype(tensor.dtype.as_numpy_dtype)
    if dtype == np.float64 and tensor.op.type == "Cast" and isinstance(other, np.ndarray):
        # LiteRT can cast to float64, and do nothing else with it.
        source = tensor.op.inputs[0]
        if source.dtype == tf.float32:
            return tf.cast(keep_rows(good, source, other.astype(np.float32)), dtype)
    if rank := tensor.shape.rank - 1:
        good = tf.reshape(good, (-1, *[1] * rank))
    if dtype.kind == "f" and tf.is_tensor(other):
        # Unless it sees a NaN or a test for one, tf2onnx selects by multiplying, which spreads it.
        return tf.where(tf.math.is_nan(tf.where(good, 0.0, np.nan)), other, tensor)
    wide = _widened(dtype)
    return tf.cast(tf.where(good, tf.cast(tensor, wide), tf.cast(other, wide)), dtype)


def _widened(dtype: np.dtype) -> np.dtype:
    """LiteRT and ONNX lack some ops for narrow integers."""
    return np.dtype(np.int32) if dtype.kind in "iu" and dtype.itemsize < 4 else dtype
