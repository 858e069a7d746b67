"""The chance of an action that an env gets, once a Gaussian draw has been clipped and rounded."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from agents_tk.core.types import Tensor

# From here on TensorFlow's float32 tanh is exactly 1 on a CPU, and within 3e-7 of it anywhere.
SATURATION = 7.905
# In standard deviations. The mass of a narrower bin is its density, and no difference of two tails.
_NARROW = 1e-5


class Placement(NamedTuple):
    """How `[D]` numbers become actions: `clip(x * scale + offset, low, high)`, perhaps rounded."""

    scale: np.ndarray
    offset: np.ndarray
    low: np.ndarray
    high: np.ndarray
    is_rounded: np.ndarray


def gaussian_log_chance(
    draw: Tensor, mean: Tensor, log_std: Tensor, placement: Placement, squashed: bool = False
) -> Tensor:
    """Returns the `[B]` log-chances of the actions that `[B, D]` Gaussian draws become.

    An element on a bound counts with the mass of that tail, a rounded one with the mass of its
    bin, and any other with its density in the action's units.

    Args:
        draw: What the Gaussian gave.
        mean: Its mean.
        log_std: The log of its standard deviation, which broadcasts to the mean.
        placement: What is done to the draw. Its scales are positive, where its bounds differ.
        squashed: Whether a tanh comes before that.
    """
    is_free = placement.high > placement.low
    scale, offset = np.where(is_free, placement.scale, 1.0), placement.offset
    lowest, highest = _limits(placement._replace(scale=scale), squashed)
    x, mean, log_std = (tf.cast(tensor, tf.float64) for tensor in (draw, mean, log_std))
    precision = tf.exp(-log_std)

    def mass_above(edge: Tensor) -> Tensor:
        return 0.5 * tf.math.erfc((edge - mean) * precision * math.sqrt(0.5))

    constant = np.log(scale) + 0.5 * math.log(2 * math.pi)
    chances = -0.5 * tf.square((x - mean) * precision) - log_std - constant
    if squashed:
        chances -= 2 * (math.log(2) - x - tf.nn.softplus(-2 * x))
    if placement.is_rounded.any():
        whole = tf.round((tf.cast(tf.tanh(draw), tf.float64) if squashed else x) * scale + offset)
        edges = [(whole + half - offset) / scale for half in (-0.5, 0.5)]
        edges = [tf.atanh(tf.clip_by_value(y, -1.0, 1.0)) if squashed else y for y in edges]
        lower, upper = tf.maximum(edges[0], lowest), tf.minimum(edges[1], highest)
        is_wide = ((upper - lower) * precision > _NARROW) & placement.is_rounded
        masses = tf.maximum(mass_above(lower) - mass_above(upper), 0.0)
        chances = tf.where(is_wide, tf.math.log(masses), chances)
    is_low = x <= lowest
    tails = tf.where(is_low, 1 - mass_above(lowest), mass_above(highest))
    chances = tf.where(is_low | (x >= highest), tf.math.log(tails), chances)
    if not is_free.all():
        chances = tf.where(is_free, chances, tf.zeros_like(chances))
    return tf.cast(tf.reduce_sum(chances, 1), tf.float32)


def _limits(placement: Placement, squashed: bool) -> list[np.ndarray]:
    """Returns the draws beyond which an action is on its lower bound, and on its upper one."""
    limits = []
    for bound, inwards in (placement.low, 1), (placement.high, -1):
        # A tanh never gets to a bound, but gets so near that float32 cannot tell the difference.
        blur = np.spacing(np.abs(bound).astype(np.float32)) / 2 if squashed else 0.0
        edge = bound + inwards * np.where(placement.is_rounded, 0.5, blur)
        limit, most = (edge - placement.offset) / placement.scale, math.tanh(SATURATION)
        limits.append(np.arctanh(limit.clip(-most, most)) if squashed else limit)
    return limits
