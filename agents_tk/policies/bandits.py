"""Policies that predict each arm's reward, and explore by probabilities that they work out."""

import abc
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from agents_tk.core.coefficients import Coefficients
from agents_tk.core.randomness import gumbel
from agents_tk.core.specs import PER_ARM, EnvSpec
from agents_tk.core.tensors import flatten_rows
from agents_tk.core.types import Choice, Nest, Seed, Tensor
from agents_tk.maths.bandits import inverse_gap_chances, thompson_chances
from agents_tk.maths.distributions import MASKED_LOGIT
from agents_tk.networks.layer_maker import LayerMaker
from agents_tk.networks.normalization import CLIP
from agents_tk.networks.reward_models import RewardMoments, RewardNetwork, RidgeRegression
from agents_tk.policies.choices import ValuePolicy
from agents_tk.policies.exportable import Workings
from agents_tk.settings.logs import BanditSettings
from exporters.formats.specs import ArraySpec, named_leaves
from exporters.formats.wrapper_stack import Affine
from exporters.runtime.info import Info

# At an `alpha` of 1, the scale of the gaps is this times the root of the arms times the rows.
_GAP_SCALE = 10.0
# Each arm is tried this often at random, and then as often again. No model expects a rare prize.
_TRIES = 15.0


class BanditPolicy(ValuePolicy):
    """Its features are those of the context, and then each arm's own, end to end.

    Attributes:
        rewards: The moments by which its `model` has them standardised.
    """

    own_keys = (PER_ARM,)

    def __init__(
        self,
        env_spec: EnvSpec,
        settings: BanditSettings,
        maker: LayerMaker,
        encoder: keras.Layer | None,
    ) -> None:
        observation = env_spec.observation
        own = observation.get(PER_ARM) if isinstance(observation, Mapping) else None
        has_context = own is None or len(observation) > 1
        super().__init__(env_spec, settings, maker, encoder, own_network=not has_context)
        self._settings, self._has_context, self._arms = settings, has_context, len(self.choices)
        if own and not (
            isinstance(own, ArraySpec) and len(own.shape) == 2 and own.shape[0] == self._arms
        ):
            raise ValueError(
                f"The observation's {PER_ARM!r} must have a row of features for each of the "
                f"{self._arms} actions. Received: {own}. If a client's log lacks some action, make "
                "the agent from the served agent's `spec`."
            )
        self._own_size = own.shape[1] if own else 0
        fixed = env_spec.arm_features or ArraySpec((self._arms, 0))
        self._fixed = np.broadcast_to(fixed.minimum, fixed.shape)
        self.rewards = RewardMoments()
        self.epsilon, self.alpha = (
            self.add_weight((), "zeros", "float32", trainable=False, autocast=False, name=name)
            for name in ("epsilon", "alpha")
        )
        self._context_size = self.example_features().shape[1] - self._arms * self._own_size
        self.model = self._make_model(self._context_size, self._own_size + fixed.shape[1], maker)
        self.build_layers([], lambda features, _: self.q_values(features))

    def inputs(self, features: Tensor, arms: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Returns the context, and any features of `[B, n]` arms, or of them all."""
        context, parts = features[:, : self._context_size], []
        if self._own_size:
            own = tf.reshape(features[:, self._context_size :], (-1, self._arms, self._own_size))
            parts.append(own if arms is None else tf.gather(own, arms, batch_dims=1))
        if self._fixed.size:
            rows = tf.zeros_like(context[:, :1, None])
            parts.append(rows + self._fixed if arms is None else tf.gather(self._fixed, arms))
        return context, tf.concat(parts, 2) if parts else None

    def error(self, features: Tensor, arm: Tensor, reward: Tensor) -> Tensor:
        """Returns by how many standard deviations `[B]` rewards are above the predictions."""
        predicted = self.model(*self.inputs(features, arm[:, None]), arm[:, None])[:, 0]
        return (reward - self.rewards.mean) / self.rewards.unit() - predicted

    def q_values(self, features: Nest, training: bool = False) -> Tensor:
        return self._in_rewards(self._standard(features))

    def noise(self, batch_size: Tensor, seed: Seed) -> Tensor:
        return gumbel((batch_size, self._arms), seed)

    def choose(self, features: Nest, action_mask: Nest, noise: Tensor | None) -> Choice:
        values = self._standard(features)
        ranks = self.masked(values, action_mask)
        if noise is not None:
            ranks = self._logits(values, features, action_mask) + noise
        return Choice(tf.argmax(ranks, 1, tf.int32), (), values)

    def explain(self, workings: Workings, wrappers: Affine | None = None) -> Info:
        chances = self._chances(workings["scores"], workings["features"], workings["action_mask"])
        return self._info(self._in_rewards(workings["scores"]), chances, workings)

    def follow_schedule(self, env_steps: Tensor, coefficients: Coefficients) -> None:
        early = (_TRIES * self._arms / tf.maximum(self.rewards.count, _TRIES * self._arms)) ** 2
        epsilon = tf.maximum(coefficients.otherwise("epsilon", 0.0), early)
        # Until two rewards have differed, nothing speaks for any arm.
        self.epsilon.assign(tf.where(self.rewards.variance > 0, epsilon, 1.0))
        self.alpha.assign(coefficients["alpha"])

    @abc.abstractmethod
    def _make_model(self, context_size: int, arm_size: int, maker: LayerMaker) -> Any: ...

    @abc.abstractmethod
    def _own_chances(self, values: Tensor, features: Tensor, legal: Tensor) -> Tensor:
        """Returns the `[B, arms]` probabilities, before `epsilon` is mixed in."""

    def _standard(self, features: Tensor) -> Tensor:
        return self.model(*self.inputs(features), None)

    def _in_rewards(self, values: Tensor) -> Tensor:
        return self.rewards.mean + self.rewards.unit() * values

    def _chances(self, values: Tensor, features: Tensor, action_mask: Nest) -> Tensor:
        chances = self._own_chances(values, features, self._offered(values, action_mask))
        return self._with_epsilon(chances, self.epsilon, action_mask)

    def _logits(self, values: Tensor, features: Tensor, action_mask: Nest) -> Tensor:
        return tf.maximum(tf.math.log(self._chances(values, features, action_mask)), MASKED_LOGIT)

    def _sampling_logits(self, features: Nest, action_mask: Nest) -> Tensor:
        return self._logits(self._standard(features), features, action_mask)

    def _read(self, observation: Nest, training: bool) -> Nest:
        if not self._own_size:
            return super()._read(observation, training)
        own = self._pooled(tf.cast(observation[PER_ARM], tf.float32))
        context = super()._read(observation, training) if self._has_context else 0 * own[:, 0, :1]
        return tf.concat([context, flatten_rows(own)], 1)

    def _pooled(self, own: Tensor) -> Tensor:
        """Standardises over all the arms together, so that equal features stay equal."""
        paths = [path for path, _ in named_leaves(self.env_spec.observation, "")]
        if (place := paths.index(f"/{PER_ARM}")) not in (positions := self.normalizer.positions):
            return own
        means, variances = (
            x[positions.index(place)] for x in (self.normalizer.means, self.normalizer.variances)
        )
        variance = tf.reduce_mean(variances, 0) + tf.math.reduce_variance(means, 0)
        scale = tf.where(variance > 0, tf.math.rsqrt(tf.maximum(variance, 1e-30)), 0.0)
        return tf.clip_by_value((own - tf.reduce_mean(means, 0)) * scale, -CLIP, CLIP)


class LinearPolicy(BanditPolicy):
    """Explores by its posterior, with the variance of all rewards for that of the noise."""

    def _make_model(self, context_size: int, arm_size: int, maker: LayerMaker) -> RidgeRegression:
        return RidgeRegression(self._arms, context_size, arm_size)

    def _own_chances(self, values: Tensor, features: Tensor, legal: Tensor) -> Tensor:
        deviations = self.alpha * self.model.deviations(*self.inputs(features))
        if vars(self._settings)["method"] == "thompson":
            return thompson_chances(values, deviations, legal)
        bounds = tf.where(legal > 0, values + deviations, MASKED_LOGIT)
        # Arms that have never been played are level, and one rollout must not try only the first.
        is_best = tf.cast(bounds >= tf.reduce_max(bounds, 1, keepdims=True), tf.float32)
        return is_best / tf.reduce_sum(is_best, 1, keepdims=True)


class NeuralPolicy(BanditPolicy):
    """Explores the less, the further an arm is behind, and the more rows it has learnt from."""

    def _make_model(self, context_size: int, arm_size: int, maker: LayerMaker) -> RewardNetwork:
        return RewardNetwork(self._arms, context_size, arm_size, self._settings, maker)

    def _own_chances(self, values: Tensor, features: Tensor, legal: Tensor) -> Tensor:
        scale = (
            _GAP_SCALE * tf.sqrt(self._arms * self.rewards.count) / tf.maximum(self.alpha, 1e-12)
        )
        return inverse_gap_chances(values, scale, legal)
