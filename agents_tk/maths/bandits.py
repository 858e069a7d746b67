"""The probabilities with which a bandit explores. `legal` is 1 for an arm on offer, and else 0."""

import math

import numpy as np
import tensorflow as tf

from agents_tk.core.types import Tensor

_DEVIATIONS, _BINS = 4.5, 48
_SMALLEST_DEVIATION = 1e-5


def thompson_chances(means: Tensor, deviations: Tensor, legal: Tensor) -> Tensor:
    """Returns each arm's chance of the largest of independent normal draws, for `[B, arms]`.

    The largest draw's range is cut into bins, which are narrowest where it begins. Within one, an
    arm has as much of the chance as it has of the rise in the log of the product of the CDFs.
    """
    deviations = tf.maximum(deviations, _SMALLEST_DEVIATION)
    lows = tf.where(legal > 0, means - _DEVIATIONS * deviations, -math.inf)
    # From where the range begins, so that float32 can tell narrow bins apart.
    means -= tf.reduce_max(lows, 1, keepdims=True)
    reach = tf.reduce_max(legal * (means + _DEVIATIONS * deviations), 1, keepdims=True)
    narrowest = tf.gather(deviations, tf.argmax(lows, 1), batch_dims=1)[:, None]
    growth = tf.math.log1p(reach / (2 * _DEVIATIONS * narrowest))
    steps = np.linspace(0, 1, _BINS + 1, dtype=np.float32)
    edges = reach * tf.math.expm1(growth * steps) / tf.math.expm1(growth)
    scores = (edges[:, :, None] - means[:, None]) / deviations[:, None]
    scores = tf.maximum(scores, -_DEVIATIONS)
    tails = tf.math.erfc(tf.abs(scores) / math.sqrt(2)) / 2
    log_cdfs = legal[:, None] * tf.where(scores < 0, tf.math.log(tails), tf.math.log1p(-tails))
    rises = tf.nn.relu(log_cdfs[:, 1:] - log_cdfs[:, :-1])
    below = tf.exp(tf.reduce_sum(log_cdfs, 2, keepdims=True))
    shares = rises / tf.maximum(tf.reduce_sum(rises, 2, keepdims=True), 1e-30)
    chances = tf.reduce_sum(tf.nn.relu(below[:, 1:] - below[:, :-1]) * shares, 1)
    return chances / tf.reduce_sum(chances, 1, keepdims=True)


def inverse_gap_chances(values: Tensor, scale: Tensor, legal: Tensor) -> Tensor:
    """Gives each arm 1 / (arms + scale * its gap to the best), and the best all the rest.

    This is Abe and Long's rule, as in SquareCB (Foster and Rakhlin 2020).
    """
    offered = tf.where(legal > 0, values, -math.inf)
    is_best = tf.one_hot(tf.argmax(offered, 1), values.shape[1])
    gaps = tf.nn.relu(tf.reduce_max(offered, 1, keepdims=True) - values)
    others = (legal - is_best) / (tf.reduce_sum(legal, 1, keepdims=True) + scale * gaps)
    return others + is_best * (1 - tf.reduce_sum(others, 1, keepdims=True))
