"""Soft actor-critic (Haarnoja et al. 2018), with its learned temperature."""

import math
from collections.abc import Collection

import keras
import tensorflow as tf

from agents_tk.algorithms.gradients import differentiate
from agents_tk.algorithms.off_policy import Sample, Update
from agents_tk.algorithms.twin_critics import TwinCriticAgent
from agents_tk.core.deferred import KERAS_PACKAGE
from agents_tk.core.randomness import derive
from agents_tk.core.tensors import weighted_mean
from agents_tk.core.types import Seed
from agents_tk.networks.target import TargetWeights
from agents_tk.networks.user_layers import penalties
from agents_tk.policies.bounded import SquashedGaussianPolicy
from agents_tk.settings.replay import SACSettings


class _Temperature(keras.layers.Layer):
    """The weight of the entropy, kept as a logarithm so that it stays positive."""

    def __init__(self, settings: SACSettings) -> None:
        super().__init__(dtype="float32", name="temperature")
        start = keras.initializers.Constant(math.log(settings.temperature))
        self.log = self.add_weight((), start, trainable=settings.learn_temperature, name="log")
        self.built = True


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class SAC(TwinCriticAgent):
    """Soft actor-critic, for bounded, continuous actions.

    Args:
        env: Any env that `fit` takes, or an `EnvSpec`. Only its spec is kept.
        seed: Fixes the weights and all of training. None picks one, and keeps it as `seed`.
        encoder: A Keras model from the observation to features for the actor and the critics.
        actor: A Keras model from the features to `(mean, log_std)` of a Gaussian, before the tanh.
        critics: A list of Keras models, usually two, from `[features, action]` to a value.
        **settings: Any of the settings below.

    Settings:
    """

    settings_class = SACSettings
    policy_class = SquashedGaussianPolicy
    settings: SACSettings
    policy: SquashedGaussianPolicy
    log_names = ("loss", "critic_loss", "actor_loss", "q_value", "entropy", "temperature")

    def _finish(self) -> None:
        self.temperature = _Temperature(self.settings)
        self.target = TargetWeights(self._critic_layers(), name="target")
        super()._finish()

    def follow_settings(self, changed: Collection[str] = ()) -> None:
        super().follow_settings(changed)
        if "temperature" in changed:
            self.temperature.log.assign(math.log(self.settings.temperature))

    def update(self, sample: Sample, seed: Seed) -> Update:
        policy, temperature = self.policy, tf.exp(self.temperature.log)
        # A fixed temperature is the user's, and so in the units of the env's rewards.
        weight = temperature / (1 if self.settings.learn_temperature else self.reward_unit.unit())
        next_features = self._next_features(sample)
        next_noise = policy.noise(sample.weight.shape[0], derive(seed, 0))
        next_action, next_log_prob = policy.action_and_log_prob(next_features, next_noise)
        with self.target.in_use():
            next_q = tf.reduce_min(self.critics(self._next_features(sample), next_action), 0)
        target = sample.reward + sample.discount * (next_q - weight * next_log_prob)
        critics = self._regress_critics(sample, target)

        with tf.GradientTape() as tape:
            noise = policy.noise(sample.weight.shape[0], derive(seed, 1))
            action, log_prob = policy.action_and_log_prob(critics.features, noise, training=True)
            q = tf.reduce_min(self.critics(critics.features, action), 0)
            actor_loss = sample.mean(weight * log_prob - q) + penalties(policy.actor)
        gradients = critics.gradients | differentiate(self, tape, actor_loss, policy.actor)

        entropy = -weighted_mean(log_prob, sample.weight)
        with tf.GradientTape() as tape:
            excess = entropy - self.coefficients.otherwise("target_entropy", -float(policy.size))
            temperature_loss = self.temperature.log * excess
        gradients |= differentiate(self, tape, temperature_loss, self.temperature)
        logs = {"actor_loss": actor_loss, "entropy": entropy, "temperature": temperature}
        logs["loss"] = critics.logs["critic_loss"] + actor_loss
        return Update(gradients, logs | critics.logs, critics.errors)
