"""Losses for each row of a batch. The caller weights and averages them."""

import tensorflow as tf

from agents_tk.core.tensors import weighted_mean
from agents_tk.core.types import Tensor

# Far outside any clip range. It keeps an overflow from turning the gradient into NaN.
LARGEST_LOG_RATIO = 20.0


def log_ratio(log_prob: Tensor, old_log_prob: Tensor) -> Tensor:
    """The log of an importance ratio, capped so that the ratio stays finite."""
    return tf.minimum(log_prob - old_log_prob, LARGEST_LOG_RATIO)


def clipped_surrogate(
    ratio: Tensor, advantage: Tensor, clip_range: Tensor, dual_clip: Tensor | None = None
) -> Tensor:
    """PPO's objective, negated (Schulman et al. 2017), with the dual clip of Ye et al. 2020."""
    clipped_ratio = tf.clip_by_value(ratio, 1 - clip_range, 1 + clip_range)
    objective = tf.minimum(ratio * advantage, clipped_ratio * advantage)
    if dual_clip is not None:
        objective = tf.where(advantage < 0, tf.maximum(objective, dual_clip * advantage), objective)
    return -objective


def value_error(
    value: Tensor, target: Tensor, old_value: Tensor, clip_range: Tensor | None = None
) -> Tensor:
    """The squared error, which gains nothing from moving past `clip_range` from `old_value`."""
    error = tf.square(value - target)
    if clip_range is None:
        return error
    clipped_value = old_value + tf.clip_by_value(value - old_value, -clip_range, clip_range)
    return tf.maximum(error, tf.square(clipped_value - target))


def quantile_huber(quantiles: Tensor, targets: Tensor) -> Tensor:
    """Quantile regression (Dabney et al. 2018) of `[B, N]` quantiles on `[B, M]` samples.

    It is scaled so that one quantile gives the plain Huber loss, with a threshold of 1.
    """
    count = quantiles.shape[1]
    levels = (tf.range(count, dtype=tf.float32)[:, None] + 0.5) / count
    errors = targets[:, None, :] - quantiles[:, :, None]
    clipped = tf.stop_gradient(tf.clip_by_value(errors, -1.0, 1.0))
    huber = clipped * (errors - clipped / 2)
    return 2 * tf.reduce_mean(tf.where(errors < 0, 1 - levels, levels) * huber, (1, 2))


def of_action(values: Tensor, action: Tensor) -> Tensor:
    """Picks `[B, ...]` from `[B, actions, ...]`. Unlike a gather, it has a dense gradient."""
    chosen = tf.one_hot(action, values.shape[1])
    return tf.reduce_sum(chosen[(..., *[None] * (len(values.shape) - 2))] * values, axis=1)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """An unbiased, never negative estimate of KL(old, new), from log(new / old) of old samples."""
    return tf.math.expm1(log_ratio) - log_ratio


def standardize(values: Tensor, weights: Tensor) -> Tensor:
    """Shifts and scales `values` to a weighted mean of 0 and a weighted variance of 1."""
    centered = values - weighted_mean(values, weights)
    return centered / (tf.sqrt(weighted_mean(tf.square(centered), weights)) + 1e-8)


def explained_variance(values: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The share of the targets' variance that `values` explain: 1 is all, and -1 the floor."""
    error, total = (
        weighted_mean(tf.square(x - weighted_mean(x, weights)), weights)
        for x in (targets - values, targets)
    )
    return tf.maximum(1 - tf.math.divide_no_nan(error, total), -1.0)
