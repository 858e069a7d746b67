"""A reward network that explores by inverse-gap weighting (Foster and Rakhlin 2020)."""

import keras
import tensorflow as tf

from agents_tk.algorithms import Batch, Logs, OffPolicy, Rollout, Sample, Seed, Tensor
from agents_tk.collectors.logged import new_rows
from agents_tk.core.tensors import merge_axes
from agents_tk.policies.bandits import NeuralPolicy
from agents_tk.settings.logs import STEPS_PER_ROLLOUT, NeuralBanditSettings

# The precision of the prior on each weight, at a `ridge` of 1.
_PRECISION = 60.0
# It counts as if there were this many more rows, or all weights would die before a signal shows.
_MORE_ROWS = 4000.0


class NeuralBandit(OffPolicy):
    """A contextual bandit whose network predicts each arm's reward.

    Args:
        env: A dataset, any env that `fit` takes, or an `EnvSpec`. Only its spec is kept.
        seed: Fixes the weights and all of training. None picks one, and keeps it as `seed`.
        encoder: A Keras model from the observation, less any `per_arm`, to features.
        **settings: Any of the settings below.

    Settings:
    """

    Settings = NeuralBanditSettings
    network_names = ("encoder",)
    settings: NeuralBanditSettings
    policy: NeuralPolicy

    def make_policy(self) -> NeuralPolicy:
        return NeuralPolicy(self.spec, self.settings, self.layer_maker, **self.user_networks())

    def prepare(self, num_envs: int, length: int | None = None) -> int:
        length = length or self.settings.rollout_length or max(1, STEPS_PER_ROLLOUT // num_envs)
        return super().prepare(num_envs, length)

    def target_layers(self) -> list[keras.Layer]:
        return []

    def targets(self, sample: Sample, seed: Seed) -> Tensor:
        return sample.reward

    def loss(self, batch: Batch) -> Logs:
        errors = self.policy.error(batch.features, batch.action, batch.targets)
        # The log of a posterior: the prior counts for more, the fewer and the noisier the rows.
        noise = tf.stop_gradient(batch.mean(tf.square(errors)))
        prior = _PRECISION * self.settings.ridge * noise / (self.policy.rewards.count + _MORE_ROWS)
        kernels = [x for x in self.policy.model.trainable_weights if len(x.shape) > 1]
        size = tf.add_n([tf.reduce_sum(tf.square(tf.cast(x, tf.float32))) for x in kernels])
        loss = (tf.square(errors) + prior * size) / 2
        return {"loss": loss, "td_error": errors}

    def _store(self, rollout: Rollout, seed: Seed) -> tuple[Tensor, Tensor]:
        self.policy.rewards.update(merge_axes(rollout.transitions.reward), new_rows(rollout))
        return super()._store(rollout, seed)
