"""The deep Q-network (Mnih et al. 2015), with the extensions of Rainbow as options."""

from typing import Any

import keras
import tensorflow as tf

from agents_tk.algorithms.agent import EnvLike
from agents_tk.algorithms.gradients import differentiate
from agents_tk.algorithms.off_policy import OffPolicyAgent, Sample, Update
from agents_tk.core.deferred import KERAS_PACKAGE
from agents_tk.core.specs import EnvSpec
from agents_tk.core.tensors import weighted_mean
from agents_tk.core.types import Seed
from agents_tk.maths import losses
from agents_tk.networks.layer_maker import LayerMaker
from agents_tk.networks.target import TargetWeights
from agents_tk.networks.user_layers import penalties
from agents_tk.policies.q_policy import QPolicy, of_action
from agents_tk.settings.replay import DQNSettings


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class DQN(OffPolicyAgent):
    """Q-learning from replay, for discrete actions.

    Args:
        env: Any env that `fit` takes, or an `EnvSpec`. Only its spec is kept.
        seed: Fixes the weights and all of training. None picks one, and keeps it as `seed`.
        encoder: A Keras model from the observation to features.
        network: A Keras model that returns each action's value, or with `dueling` the pair
            `(advantages, value)`. With `quantiles`, each has a last axis of that size. It reads
            the features if there is an `encoder` or a memory, and otherwise the observation.
        **settings: Any of the settings below.

    Settings:
    """

    settings_class = DQNSettings
    settings: DQNSettings
    policy: QPolicy
    log_names = ("loss", "q_value")

    def __init__(
        self,
        env: EnvLike | EnvSpec,
        *,
        seed: int | None = None,
        encoder: keras.Layer | None = None,
        network: keras.Layer | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(env, seed, settings, {"encoder": encoder, "network": network})
        self.policy = QPolicy(
            self.spec,
            self.settings,
            LayerMaker(self.seed),
            encoder,
            network,
            dueling=self.settings.dueling,
            quantiles=self.settings.quantiles,
        )
        followed = [*self.policy.feature_layers(), self.policy.network]
        self.target = TargetWeights(followed, name="target")
        self._finish()

    def user_layers(self) -> dict[str, Any]:
        return {"encoder": self.policy.user_encoder(), "network": self.policy.user_network()}

    def update(self, sample: Sample, seed: Seed) -> Update:
        policy = self.policy
        with self.target.in_use():
            next_q = chooser = policy.quantiles(self._next_features(sample))
        if self.settings.double:
            chooser = policy.quantiles(self._next_features(sample))
        next_action = policy.best(chooser, sample.next_step.action_mask)
        target = sample.reward[:, None] + sample.discount[:, None] * of_action(next_q, next_action)

        with tf.GradientTape() as tape:
            features = self._features(sample, training=True)
            q = of_action(policy.quantiles(features, training=True), sample.action)
            # For a single value, Huber's loss would find the median, and overlook rare endings.
            rows = (
                losses.quantile_huber(q, target) if q.shape[1] > 1 else (q - target)[:, 0] ** 2 / 2
            )
            loss = sample.mean(rows) + penalties(policy)
        q_value = weighted_mean(tf.reduce_mean(q, 1), sample.weight) * self.reward_unit.unit()
        logs = {"loss": loss, "q_value": q_value}
        return Update(differentiate(self, tape, loss, policy), logs, tf.reduce_mean(target - q, 1))
