"""Between a table's own values and the numbers that networks read, inside the served graph.

XLA has no strings, so training only ever sees a category's place in its spec's list. A lookup table
would be one more resource to load, and comparing costs no more than the one-hot that follows.
"""

import tensorflow as tf

from agents_tk.core.types import Tensor
from exporters.formats.specs import ArraySpec


def as_places(spec: ArraySpec, values: Tensor) -> Tensor:
    """Is `arrays.as_places`, for tensors."""
    if spec.categories:
        is_same = tf.equal(values[..., None], tf.constant(spec.categories, spec.dtype))
        count = len(spec.categories)
        return tf.cast(tf.reduce_min(tf.where(is_same, tf.range(count), count), -1), tf.int64)
    return values if spec.fill is None else tf.where(tf.math.is_nan(values), spec.fill, values)


def from_places(spec: ArraySpec, places: Tensor) -> Tensor:
    """Returns the categories at these places."""
    if not spec.categories:
        return places
    return tf.gather(tf.constant(spec.categories, spec.dtype), places)
