"""The deep Q-network (Mnih et al. 2015), with the extensions of Rainbow as options."""

from typing import Any

import tensorflow as tf

from agents_tk import maths
from agents_tk.algorithms import Batch, Logs, OffPolicy, QPolicy, Sample, Seed, Tensor
from agents_tk.settings.replay import DQNSettings


class DQN(OffPolicy):
    """Q-learning from replay, for discrete actions.

    Args:
        env: Any env or dataset that `fit` takes, or an `EnvSpec`. Only its spec is kept.
        seed: Fixes the weights and all of training. None picks one, and keeps it as `seed`.
        encoder: A Keras model from the observation to features.
        network: A Keras model that returns each action's value, or with `dueling` the pair
            `(advantages, value)`. With `quantiles`, each has a last axis of that size. It reads
            the features if there is an `encoder` or a memory, and otherwise the observation.
        **settings: Any of the settings below.

    Settings:
    """

    Settings = DQNSettings
    settings: DQNSettings
    policy: QPolicy

    def make_policy(self) -> QPolicy:
        heads: dict[str, Any] = {
            "dueling": self.settings.dueling,
            "quantiles": self.settings.quantiles,
            "layer_normalization": self.settings.layer_normalization,
        }
        return QPolicy(self.spec, self.settings, self.layer_maker, **self.user_networks() | heads)

    def offline_note(self, has_episodes: bool) -> str | None:
        if self.settings.conservative_coefficient is not None:
            return None
        return (
            "This DQN will overrate the actions that the dataset lacks. Make it from the dataset, "
            "or give it `conservative_coefficient=1`."
        )

    def targets(self, sample: Sample, seed: Seed) -> Tensor:
        with self.target.in_use():
            next_q = chooser = self.policy.quantiles(self.next_features(sample))
        if self.settings.double:
            chooser = self.policy.quantiles(self.next_features(sample))
        next_q = maths.of_action(next_q, self.policy.best(chooser, sample.next_step.action_mask))
        return sample.reward[:, None] + sample.discount[:, None] * next_q

    def loss(self, batch: Batch) -> Logs:
        every = self.policy.quantiles(batch.features, training=True)
        q, target = maths.of_action(every, batch.action), batch.targets
        # For a single value, Huber's loss would find the median, and overlook rare endings.
        rows = maths.quantile_huber(q, target) if q.shape[1] > 1 else (q - target)[:, 0] ** 2 / 2
        logs = {}
        if (weight := self.settings.conservative_coefficient) is not None:  # Kumar et al. 2020.
            values = self.policy.masked(tf.reduce_mean(every, 2), batch.step.action_mask)
            logs["conservative_loss"] = tf.reduce_logsumexp(values, 1) - tf.reduce_mean(q, 1)
            rows += weight * logs["conservative_loss"]
        return logs | {
            "loss": rows,
            "q_value": tf.reduce_mean(q, 1) * self.reward_unit.unit(),
            "td_error": tf.reduce_mean(target - q, 1),
        }
