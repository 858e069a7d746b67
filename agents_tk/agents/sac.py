"""Soft actor-critic (Haarnoja et al. 2018), with its learned temperature."""

import math
from collections.abc import Collection
from typing import Any

import keras
import tensorflow as tf

from agents_tk import maths
from agents_tk.algorithms import (
    Batch,
    Logs,
    Sample,
    Seed,
    SquashedGaussianPolicy,
    Tensor,
    TwinCritic,
    Update,
)
from agents_tk.settings.replay import SACSettings


class _Temperature(keras.layers.Layer):
    """The weight of the entropy, kept as a logarithm so that it stays positive."""

    def __init__(self, settings: SACSettings) -> None:
        super().__init__(dtype="float32", name="temperature")
        start = keras.initializers.Constant(math.log(settings.temperature))
        self.log = self.add_weight((), start, trainable=settings.learn_temperature, name="log")
        self.built = True


class SAC(TwinCritic):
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

    Settings = SACSettings
    settings: SACSettings
    policy: SquashedGaussianPolicy

    def make_networks(self) -> None:
        super().make_networks()
        self.temperature = _Temperature(self.settings)

    def target_layers(self) -> list[keras.Layer]:
        return [*self.policy.feature_layers(), self.critics]

    def targets(self, sample: Sample, seed: Seed) -> Tensor:
        next_features = self.next_features(sample)
        noise = self.policy.noise(sample.weight.shape[0], maths.derive(seed, 0))
        action, log_prob = self.policy.action_and_log_prob(next_features, noise)
        with self.target.in_use():
            next_q = tf.reduce_min(self.critics(self.next_features(sample), action), 0)
        return sample.reward + sample.discount * (next_q - self._entropy_weight() * log_prob)

    def actor_loss(self, batch: Batch, seed: Seed) -> Logs:
        noise = self.policy.noise(batch.weight.shape[0], maths.derive(seed, 1))
        action, log_prob = self.policy.action_and_log_prob(batch.features, noise, training=True)
        q = tf.reduce_min(self.critics(batch.features, action), 0)
        return {
            "loss": self._entropy_weight() * log_prob - q,
            "entropy": -log_prob,
            "temperature": tf.exp(self.temperature.log),
        }

    def trained_apart(self) -> list[keras.Layer]:
        return [*super().trained_apart(), self.temperature]

    def update(self, sample: Sample, seed: Seed) -> Update:
        found = super().update(sample, seed)
        wanted = self.coefficients.otherwise("target_entropy", -float(self.policy.size))
        with tf.GradientTape() as tape:
            loss = self.temperature.log * (found.logs["entropy"] - wanted)
        gradients = self.gradients(tape, loss, self.temperature.trainable_variables)
        return found._replace(gradients=found.gradients | gradients)

    def follow_settings(self, changed: Collection[str] = ()) -> None:
        super().follow_settings(changed)
        if "temperature" in changed:
            self.temperature.log.assign(math.log(self.settings.temperature))

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        super().load_weights(*args, **kwargs)
        if not self.settings.learn_temperature:  # Then it is a setting, which the agent keeps.
            self.follow_settings(["temperature"])

    def _entropy_weight(self) -> Tensor:
        # A fixed temperature is the user's, and so in the units of the env's rewards.
        unit = 1 if self.settings.learn_temperature else self.reward_unit.unit()
        return tf.exp(self.temperature.log) / unit
