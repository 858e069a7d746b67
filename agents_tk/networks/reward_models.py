"""What bandits predict rewards with. Each gives them standardised, for any `[B, n]` of the arms.

`context` is `[B, G]`. `arm_features` is `[B, n, D]`, or None if the arms have none.
"""

from typing import Any

import keras
import tensorflow as tf

from agents_tk.core.tensors import weighted_mean
from agents_tk.core.types import Tensor
from agents_tk.networks.dense import Dense
from agents_tk.networks.layer_maker import LayerMaker
from agents_tk.settings.shared import AgentSettings

# Of all the arms' Gram matrices together, and of the one that they share.
MOST_VALUES, WIDEST = 2**25, 2048


class _Statistics(keras.layers.Layer):
    def __init__(self, name: str) -> None:
        super().__init__(dtype="float32", autocast=False, name=name)
        self.built = True

    def _state(self, name: str, *shape: int, dtype: str = "float32") -> Any:
        return self.add_weight(shape, "zeros", dtype, trainable=False, autocast=False, name=name)


class RewardMoments(_Statistics):
    """The count, the mean and the variance of all the rewards so far."""

    def __init__(self) -> None:
        super().__init__("rewards")
        self.count, self.mean, self.variance = map(self._state, ("count", "mean", "variance"))

    def unit(self) -> Tensor:
        """Returns the standard deviation, or 1 while all rewards have been equal."""
        return tf.where(self.variance > 0, tf.sqrt(self.variance), 1.0)

    def update(self, rewards: Tensor, weights: Tensor) -> None:
        """Merges in the `[N]` rewards whose weight is 1."""
        rows = tf.reduce_sum(weights)
        share, center = rows / tf.maximum(self.count + rows, 1), weighted_mean(rewards, weights)
        within, shift = weighted_mean(tf.square(rewards - center), weights), center - self.mean
        self.variance.assign((1 - share) * (self.variance + share * shift**2) + share * within)
        self.mean.assign_add(share * shift)
        self.count.assign_add(rows)


class _Scaling(_Statistics):
    """Standardises some features, and puts a 1 before them. Flags are only centred."""

    def __init__(self, size: int, name: str) -> None:
        super().__init__(name)
        # Sums are taken from the first row, or a large offset would drown the variance.
        self.origin, self.center, self.scale = (
            self._state(x, size) for x in ("origin", "center", "scale")
        )

    def standard(self, values: Tensor) -> Tensor:
        return _after_a_one((values - self.origin - self.center) * self.scale)

    def raw(self, values: Tensor, is_first: Tensor) -> Tensor:
        self.origin.assign(tf.where(is_first, values[0], self.origin))
        return _after_a_one(tf.cast(values - self.origin, tf.float64))

    def follow(self, gram: Tensor) -> Tensor:
        """Takes the sums of products of `raw`, and returns the matrix from it to `standard`."""
        count = tf.maximum(gram[0, 0], 1)
        center, squares = gram[0, 1:] / count, tf.linalg.diag_part(gram)[1:] / count
        variance, mean = squares - center**2, center + tf.cast(self.origin, tf.float64)
        is_flag = tf.abs(variance - mean * (1 - mean)) < 1e-12
        scale = tf.where(is_flag, tf.ones_like(mean), tf.math.rsqrt(tf.maximum(variance, 1e-70)))
        scale *= tf.cast(variance > 1e-12 * squares, tf.float64)
        self.center.assign(tf.cast(center, tf.float32))
        self.scale.assign(tf.cast(scale, tf.float32))
        first_column = tf.pad(-(center * scale)[:, None], [(1, 0), (0, center.shape[0])])
        return tf.linalg.diag(_after_a_one(scale)) + first_column


class RidgeRegression(_Statistics):
    """A linear model for each arm. Arms with features share one, which also has a term for each.

    It keeps float64 sums in the features' own units, and standardises them only to solve. So the
    result is that of all the rows at once, whatever their order.
    """

    def __init__(self, arms: int, context_size: int, arm_size: int) -> None:
        super().__init__("ridge_regression")
        self._arms, self._arm_size = arms, arm_size
        models, size = (
            (1, (1 + context_size) * (1 + arm_size) + arms)
            if arm_size
            else (arms, 1 + context_size)
        )
        if size > WIDEST or models * size**2 > MOST_VALUES:
            raise ValueError(
                f"A linear model of {arms:,} arms with {context_size:,} features, which count each "
                f"category, and {arm_size:,} for each arm is too large to solve. Use NeuralBandit, "
                "or leave out the columns with the most categories."
            )
        self.context_scaling = _Scaling(context_size, "context_scaling")
        self.arm_scaling = _Scaling(arm_size, "arm_scaling") if arm_size else None
        self.gram = self._state("gram", models, size, size, dtype="float64")
        self.moments = self._state("moments", models, size, dtype="float64")
        self.coefficients = self._state("coefficients", models, size)
        # The inverse of the Cholesky factor of the precision.
        self.root = self._state("root", models, size, size)

    def call(self, context: Tensor, arm_features: Tensor | None, arms: Tensor | None) -> Tensor:
        terms = self._terms(context, arm_features, arms)
        if self.arm_scaling:
            return tf.reduce_sum(terms * self.coefficients, 2)
        values = terms @ tf.transpose(self.coefficients)
        return values if arms is None else tf.gather(values, arms, batch_dims=1)

    def deviations(self, context: Tensor, arm_features: Tensor | None) -> Tensor:
        """Returns the posterior's standard deviation for all the arms."""
        terms, size = self._terms(context, arm_features, None), self.root.shape[2]
        rotated = tf.reshape(terms, (-1, size)) @ tf.transpose(tf.reshape(self.root, (-1, size)))
        return tf.norm(tf.reshape(rotated, (-1, self._arms, size)), axis=2)

    def add(
        self,
        context: Tensor,
        arm_features: Tensor | None,
        arm: Tensor,
        reward: Tensor,
        weights: Tensor,
    ) -> None:
        """Takes in `[N]` rows, with the `[N, 1, D]` features of the arm that each has played."""
        is_first = tf.equal(tf.reduce_sum(self.gram[:, 0, 0]), 0)
        terms, models = self.context_scaling.raw(context, is_first), self.gram.shape[0]
        if self.arm_scaling and arm_features is not None:
            own = self.arm_scaling.raw(arm_features[:, 0], is_first)[:, None]
            terms, arm = self._joined(terms, own, arm[:, None])[:, 0], tf.zeros_like(arm)
        weighted = terms * tf.cast(weights, tf.float64)[:, None]
        # Whichever of the two holds fewer values on the way.
        if models > terms.shape[1]:
            gram = tf.math.unsorted_segment_sum(weighted[:, :, None] * terms[:, None], arm, models)
        else:
            spread = tf.one_hot(arm, models, dtype=tf.float64)[:, :, None] * weighted[:, None]
            gram = tf.transpose(tf.reshape(spread, (terms.shape[0], -1))) @ terms
        self.gram.assign_add(tf.reshape(gram, self.gram.shape))
        gains = weighted * tf.cast(reward, tf.float64)[:, None]
        self.moments.assign_add(tf.math.unsorted_segment_sum(gains, arm, models))

    def solve(self, rewards: RewardMoments, ridge: Tensor) -> None:
        """With a `ridge` of 1, the prior expects all the terms together to vary as rewards do."""
        total, width = tf.reduce_sum(self.gram, 0), 1 + self._arm_size
        products = total.shape[0] - self._arms * bool(self._arm_size)
        change = self.context_scaling.follow(total[:products:width, :products:width])
        if self.arm_scaling:
            own = self.arm_scaling.follow(total[:width, :width])
            change = tf.reshape(change[:, None, :, None] * own[:, None], (products, products))
            ones = tf.pad(tf.ones(self._arms, tf.float64), [(products, 0)])
            change = tf.pad(change, [(0, self._arms)] * 2) + tf.linalg.diag(ones)
        gram = change @ self.gram @ tf.transpose(change)
        mean, unit, ridge = (tf.cast(x, tf.float64) for x in (rewards.mean, rewards.unit(), ridge))
        moments = ((self.moments - mean * self.gram[:, 0]) / unit) @ tf.transpose(change)
        power = tf.maximum(tf.reduce_sum(tf.linalg.trace(gram)) / tf.maximum(total[0, 0], 1), 1)
        identity = tf.eye(total.shape[0], batch_shape=gram.shape[:1], dtype=tf.float64)
        root = tf.linalg.triangular_solve(
            tf.linalg.cholesky(gram + ridge * power * identity), identity
        )
        solved = tf.linalg.matvec(root, tf.linalg.matvec(root, moments), transpose_a=True)
        self.coefficients.assign(tf.cast(solved, tf.float32))
        self.root.assign(tf.cast(root, tf.float32))

    def _terms(self, context: Tensor, arm_features: Tensor | None, arms: Tensor | None) -> Tensor:
        terms = self.context_scaling.standard(context)
        if not self.arm_scaling:
            return terms
        return self._joined(terms, self.arm_scaling.standard(arm_features), arms)

    def _joined(self, terms: Tensor, own: Tensor, arms: Tensor | None) -> Tensor:
        """Without their products, the context could not change which arm is best."""
        products = terms[:, None, :, None] * own[:, :, None]
        products = tf.reshape(products, (-1, own.shape[1], terms.shape[1] * own.shape[2]))
        arms = (
            tf.range(self._arms) + tf.zeros_like(own[:, :, 0], tf.int32) if arms is None else arms
        )
        return tf.concat([products, tf.one_hot(arms, self._arms, dtype=terms.dtype)], 2)


class RewardNetwork(keras.layers.Layer):
    """A perceptron with an output for each arm. Arms with features share one that has a single."""

    def __init__(
        self,
        arms: int,
        context_size: int,
        arm_size: int,
        settings: AgentSettings,
        maker: LayerMaker,
    ) -> None:
        super().__init__(autocast=False, name="reward_network")
        hidden, self._activation = settings.hidden_units, settings.activation
        self.of_context = self.of_arm = self.embedding = None
        if arm_size:
            # The first layer in three parts, so that the context's is worked out only once.
            context_part, arm_part = (
                Dense((hidden or (1,))[0], kernel_initializer=maker.orthogonal(1.0)) for _ in "ca"
            )
            context_part.build((None, context_size))
            arm_part.build((None, arm_size))
            self.of_context, self.of_arm = context_part, arm_part
            self.embedding = self.add_weight((arms, arm_part.units), "zeros", name="embedding")
            context_size, hidden, arms = arm_part.units, hidden[1:], 1
        self.perceptron = maker.perceptron(hidden, self._activation, arms, 0.1, "perceptron")
        self.perceptron.build((None, context_size))
        self.built = True

    def call(self, context: Tensor, arm_features: Tensor | None, arms: Tensor | None) -> Tensor:
        if not (self.of_context and self.of_arm) or arm_features is None:
            values = tf.cast(self.perceptron(context), tf.float32)
            return values if arms is None else tf.gather(values, arms, batch_dims=1)
        own = self.embedding if arms is None else tf.gather(self.embedding, arms)
        hidden = self.of_context(context)[:, None] + self.of_arm(arm_features)
        hidden = keras.activations.get(self._activation)(hidden + tf.cast(own, hidden.dtype))
        values = self.perceptron(tf.reshape(hidden, (-1, hidden.shape[2])))
        return tf.reshape(tf.cast(values, tf.float32), (-1, arm_features.shape[1]))


def _after_a_one(values: Tensor) -> Tensor:
    return tf.concat([tf.ones_like(values[..., :1]), values], -1)
