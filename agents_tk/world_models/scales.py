"""Learning numbers whose size is not known beforehand."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from agents_tk.core.deferred import KERAS_PACKAGE
from agents_tk.core.rules import Rule
from agents_tk.core.types import Tensor
from agents_tk.networks.dense import Dense

_register = keras.saving.register_keras_serializable(KERAS_PACKAGE)


def symlog(values: Tensor) -> Tensor:
    """Returns sign(x) · log(1 + |x|), which leaves small numbers nearly as they are."""
    signs = _signs(values)
    return signs * tf.math.log(1 + signs * values)


def symexp(values: Tensor) -> Tensor:
    """Undoes `symlog`."""
    signs = _signs(values)
    return signs * (tf.exp(signs * values) - 1)


def _signs(values: Tensor) -> Tensor:
    """Is never 0, so that the slope at 0 is 1."""
    ones = tf.ones_like(values)
    return tf.where(tf.less(values, 0), -ones, ones)


@_register
class TwoHotHead(keras.layers.Layer):
    """`head(features)` gives logits over bins, which are evenly spaced in `symlog` units.

    Learning a number by cross-entropy keeps gradients the same size for any target. A new head
    predicts 0.

    Args:
        bins: How many there are.
        limit: The outermost are at plus and minus this, in symlog units. 16 is about 9 million.
    """

    def __init__(self, bins: int = 64, limit: float = 16.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bins = Rule(int, at_least=2).check("bins", bins)
        self.limit = Rule(float, above=0, at_most=80).check("limit", limit)
        self._centers = np.linspace(-limit, limit, bins, dtype=np.float32)
        self.dense = Dense(bins, kernel_initializer="zeros")

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"bins": self.bins, "limit": self.limit}

    def build(self, features_shape: Any) -> None:
        self.dense.build(features_shape)

    def call(self, features: Tensor) -> Tensor:
        return tf.cast(self.dense(features), tf.float32)

    def predict(self, logits: Tensor) -> Tensor:
        """Returns the `[B]` numbers that `[B, bins]` logits stand for."""
        return symexp((tf.nn.softmax(logits) @ self._centers[:, None])[:, 0])

    def encode(self, targets: Tensor) -> Tensor:
        """Shares each of `[B]` numbers between the two nearest bins, so that their mean is it."""
        places = tf.clip_by_value(symlog(targets), -self.limit, self.limit)[:, None]
        spacing = 2 * self.limit / (self.bins - 1)
        return tf.nn.relu(1 - tf.abs(places - self._centers) / spacing)

    def loss(self, logits: Tensor, *targets: Tensor) -> Tensor:
        """Returns each row's cross-entropy, summed over the targets if there are several."""
        wanted = tf.stop_gradient(tf.add_n([self.encode(x) for x in targets]))
        return -((wanted * tf.nn.log_softmax(logits)) @ tf.ones((self.bins, 1)))[:, 0]


@_register
class ReturnScale(keras.layers.Layer):
    """`scale(advantages)` divides by the running spread of returns, if that is over 1.

    So large returns shrink to one size, and the noise in sparse ones is never magnified.

    Args:
        rate: How far each `update` moves the running spread.
    """

    def __init__(self, rate: float = 0.01, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.rate = Rule(float, above=0, at_most=1).check("rate", rate)
        self.spread = self.add_weight((), "zeros", trainable=False, name="spread")
        self.built = True

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"rate": self.rate}

    def call(self, advantages: Tensor) -> Tensor:
        return advantages / tf.maximum(self.spread, 1.0)

    @staticmethod
    def measure(returns: Tensor) -> Tensor:
        """Returns the distance from the 5th percentile to the 95th, each the nearest member."""
        ordered = tf.sort(tf.reshape(returns, [-1]))
        outside = round(0.05 * (ordered.shape[0] - 1))
        return ordered[-1 - outside] - ordered[outside]

    def update(self, spread: Tensor) -> None:
        """Moves towards what `measure` has found."""
        self.spread.assign_add(self.rate * (spread - self.spread))
