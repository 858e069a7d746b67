"""Distributions over batches of actions. Log-probabilities and entropies have shape `[B]`."""

import math
from typing import Protocol

import tensorflow as tf

from agents_tk.tensors import derive, map_nest, select
from agents_tk.types import Nest, Seed, Tensor

# Finite, so that a row with no legal choice (a terminal one, say) gives no NaN.
MASKED_LOGIT = -1e30
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Distribution(Protocol):
    """A batch of distributions."""

    def sample(self, seed: Seed) -> Nest:
        """Draws an action for each row."""

    def mode(self) -> Nest:
        """Returns each row's most likely action."""

    def log_prob(self, action: Nest) -> Tensor:
        """Returns the log-probability, or log-density, of each row's action."""

    def entropy(self) -> Tensor:
        """Returns each row's entropy, in nats."""


class Categorical:
    """K independent choices among N. `logits` is `[B, K, N]`, and an action is `int32[B, K]`."""

    def __init__(self, logits: Tensor, legal: Tensor | None = None) -> None:
        self.logits = logits if legal is None else tf.where(legal, logits, MASKED_LOGIT)

    def sample(self, seed: Seed) -> Tensor:
        # The Gumbel-max trick. The lower limit keeps the noise finite.
        uniform = tf.random.stateless_uniform(tf.shape(self.logits), seed, minval=1e-20, maxval=1)
        return tf.argmax(self.logits - tf.math.log(-tf.math.log(uniform)), -1, tf.int32)

    def mode(self) -> Tensor:
        return tf.argmax(self.logits, -1, tf.int32)

    def log_prob(self, action: Tensor) -> Tensor:
        chosen = tf.one_hot(action, self.logits.shape[-1])
        return tf.reduce_sum(chosen * tf.nn.log_softmax(self.logits), (1, 2))

    def entropy(self) -> Tensor:
        log_probabilities = tf.nn.log_softmax(self.logits)
        probabilities = tf.exp(log_probabilities)
        # Without the floor, a masked logit times a gradient could overflow.
        return -tf.reduce_sum(probabilities * tf.maximum(log_probabilities, -1e3), (1, 2))


class Normal:
    """Independent Gaussians. `mean` is `[B, D]`, and `log_std` broadcasts to it."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean = mean
        self.log_std = log_std

    def sample(self, seed: Seed) -> Tensor:
        noise = tf.random.stateless_normal(tf.shape(self.mean), seed)
        return self.mean + tf.exp(self.log_std) * noise

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        standardized = (action - self.mean) * tf.exp(-self.log_std)
        return -tf.reduce_sum(0.5 * tf.square(standardized) + self.log_std + _HALF_LOG_TWO_PI, 1)

    def entropy(self) -> Tensor:
        return tf.reduce_sum(tf.zeros_like(self.mean) + self.log_std + 0.5 + _HALF_LOG_TWO_PI, 1)


def squashed_normal(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `tanh(mean + std · noise)` for standard normal `noise`, and its log-density."""
    unsquashed = mean + tf.exp(log_std) * noise
    # log(1 - tanh(x)²), in a form that stays finite.
    log_slope = 2 * (math.log(2) - unsquashed - tf.nn.softplus(-2 * unsquashed))
    surprise = 0.5 * tf.square(noise) + log_std + _HALF_LOG_TWO_PI + log_slope
    return tf.tanh(unsquashed), -tf.reduce_sum(surprise, 1)


def correlated_noise(last: Tensor, first: Tensor, correlation: float, seed: Seed) -> Tensor:
    """Advances `[B, D]` standard normal Ornstein-Uhlenbeck noise, which restarts at `first`."""
    fresh = tf.random.stateless_normal(tf.shape(last), seed)
    if correlation == 0:
        return fresh
    return select(first, fresh, correlation * last + math.sqrt(1 - correlation**2) * fresh)


class Joint:
    """A nest of independent distributions, whose action is a nest of the same structure."""

    def __init__(self, parts: Nest) -> None:
        self.parts = parts

    def sample(self, seed: Seed) -> Nest:
        first, *others = tf.nest.flatten(self.parts)
        samples = [first.sample(seed), *(p.sample(derive(seed, i)) for i, p in enumerate(others))]
        return tf.nest.pack_sequence_as(self.parts, samples)

    def mode(self) -> Nest:
        return map_nest(lambda part: part.mode(), self.parts)

    def log_prob(self, action: Nest) -> Tensor:
        return tf.add_n(tf.nest.flatten(map_nest(lambda p, a: p.log_prob(a), self.parts, action)))

    def entropy(self) -> Tensor:
        return tf.add_n([part.entropy() for part in tf.nest.flatten(self.parts)])
