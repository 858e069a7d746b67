"""Twin delayed deep deterministic policy gradient (Fujimoto et al. 2018)."""

import tensorflow as tf

from agents_tk.algorithms import (
    Batch,
    DeterministicPolicy,
    Logs,
    Sample,
    Seed,
    Tensor,
    TwinCritic,
)
from agents_tk.settings.replay import TD3Settings


class TD3(TwinCritic):
    """Twin delayed DDPG, for bounded, continuous actions.

    Args:
        env: Any env that `fit` takes, or an `EnvSpec`. Only its spec is kept.
        seed: Fixes the weights and all of training. None picks one, and keeps it as `seed`.
        encoder: A Keras model from the observation to features for the actor and the critics.
        actor: A Keras model from the features to the action, before the tanh.
        critics: A list of Keras models, usually two, from `[features, action]` to a value.
        **settings: Any of the settings below.

    Settings:
    """

    Settings = TD3Settings
    settings: TD3Settings
    policy: DeterministicPolicy
    policy_class = DeterministicPolicy

    def targets(self, sample: Sample, seed: Seed) -> Tensor:
        policy, largest = self.policy, self.settings.target_noise_clip
        with self.target.in_use():
            next_features = self.next_features(sample)
            noise = self.settings.target_noise * policy.noise(sample.weight.shape[0], seed)
            noise = tf.clip_by_value(noise, tf.negative(largest), largest)
            next_action = tf.clip_by_value(policy.action(next_features, None) + noise, -1.0, 1.0)
            next_q = tf.reduce_min(self.critics(next_features, next_action), 0)
        return sample.reward + sample.discount * next_q

    def actor_loss(self, batch: Batch, seed: Seed) -> Logs:
        action = self.policy.action(batch.features, None, training=True)
        return {"loss": -self.critics(batch.features, action)[0]}

    def actor_period(self) -> int:
        return self.settings.policy_delay
