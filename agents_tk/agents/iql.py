"""Implicit Q-learning (Kostrikov, Nair and Levine 2021)."""

import math

import keras
import tensorflow as tf

from agents_tk.algorithms import (
    ActorCritic,
    Batch,
    Critics,
    Logs,
    Nest,
    OffPolicy,
    Sample,
    Seed,
    Tensor,
)
from agents_tk.settings.logs import IQLSettings

LARGEST_WEIGHT = 100.0


class IQL(OffPolicy):
    """Offline RL for any actions. It values only those in its data, and imitates the better ones.

    Args:
        env: A dataset, any env that `fit` takes, or an `EnvSpec`. Only its spec is kept.
        seed: Fixes the weights and all of training. None picks one, and keeps it as `seed`.
        encoder: A Keras model from the observation to features for all the networks.
        network: A Keras model that returns `(action_outputs, value)`, as PPO's does.
        critics: A list of Keras models, usually two, from `[features, action]` to a value. A
            discrete action is one-hot.
        **settings: Any of the settings below.

    Settings:
    """

    Settings = IQLSettings
    network_names = ("encoder", "network", "critics")
    settings: IQLSettings
    policy: ActorCritic

    def make_policy(self) -> ActorCritic:
        encoder, network, _ = self.user_networks().values()
        if network is not None and encoder is None and not self.settings.recurrent:
            raise ValueError("The critics read features too, so give an `encoder` with `network`.")
        return ActorCritic(self.spec, self.settings, self.layer_maker, encoder, network)

    def make_networks(self) -> None:
        given, features = self.user_networks()["critics"], self.policy.example_features()
        self.critics = Critics(self.settings, self.layer_maker, given, name="critics")
        self.critics(features, tf.zeros((len(features), self.policy.action_layout.size)))

    def target_layers(self) -> list[keras.Layer]:
        return [*self.policy.feature_layers(), self.critics]

    def targets(self, sample: Sample, seed: Seed) -> Nest:
        with self.target.in_use():
            q = self.critics(self.features(sample), self._encoded(sample.action))
        following = self.policy.value(self.next_features(sample))
        return {
            "q": tf.reduce_min(q, 0),
            "return": sample.reward + sample.discount * following,
            "discount": sample.discount,
        }

    def loss(self, batch: Batch) -> Logs:
        settings, targets = self.settings, batch.targets
        distribution, value = self.policy.distribution_and_value(
            batch.features, batch.step, batch.action
        )
        q = self.critics(batch.features, self._encoded(batch.action), training=True)
        advantage = targets["q"] - value
        side = tf.where(advantage < 0, 1 - settings.expectile, settings.expectile)
        # In their own standard deviations, so that the setting suits rewards of any size.
        size = tf.sqrt(batch.mean(tf.square(advantage))) + 1e-8
        exponent = self._advantage_weight(batch) * advantage / size
        weight = tf.stop_gradient(tf.exp(tf.minimum(exponent, math.log(LARGEST_WEIGHT))))
        losses = {
            "critic_loss": tf.reduce_sum(tf.square(q - targets["return"]), 0) / 2,
            "value_loss": side * tf.square(advantage),
            "actor_loss": -weight * distribution.log_prob(batch.action),
        }
        return losses | {
            "loss": tf.add_n(list(losses.values())),
            "q_value": tf.reduce_mean(q, 0) * self.reward_unit.unit(),
            "td_error": tf.reduce_mean(tf.abs(q - targets["return"]), 0),
        }

    def _advantage_weight(self, batch: Batch) -> float | Tensor:
        if self.settings.advantage_weight is not None:
            return self.settings.advantage_weight
        # Bootstrapped advantages are mostly noise, and the mean of the few continuous actions
        # that they happen to favour may be like none in the log.
        bootstraps = batch.mean(batch.targets["discount"]) > 0
        return tf.where(bootstraps & bool(self.policy.action_layout.continuous_size), 1.0, 3.0)

    def _encoded(self, action: Nest) -> Tensor:
        layout = self.policy.action_layout
        return layout.within_bounds(layout.encode(action, limit=math.inf))
