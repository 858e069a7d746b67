"""The parallelised Q-network (Gallici et al. 2024)."""

from typing import Any

import keras
import tensorflow as tf

from agents_tk.algorithms.agent import EnvLike
from agents_tk.algorithms.on_policy import Batch, OnPolicyAgent
from agents_tk.core.deferred import KERAS_PACKAGE
from agents_tk.core.specs import EnvSpec
from agents_tk.core.tensors import merge_axes, weighted_mean
from agents_tk.core.types import Logs, Nest, Rollout, Tensor
from agents_tk.maths.returns import lambda_returns
from agents_tk.networks.layer_maker import LayerMaker
from agents_tk.networks.reward_scaling import RewardOffset, RewardUnit
from agents_tk.policies.q_policy import QPolicy, of_action
from agents_tk.settings.replay import PQNSettings


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class PQN(OnPolicyAgent):
    """Q(λ) on many envs at once, for discrete actions. LayerNorm stands in for a target network.

    Args:
        env: Any env that `fit` takes, or an `EnvSpec`. Only its spec is kept.
        seed: Fixes the weights and all of training. None picks one, and keeps it as `seed`.
        encoder: A Keras model from the observation to features.
        network: A Keras model that returns each action's value, and should normalise its layers.
            It reads the features if there is an `encoder` or a memory, and else the observation.
        **settings: Any of the settings below.

    Settings:
    """

    settings_class = PQNSettings
    settings: PQNSettings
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
        maker = LayerMaker(self.seed, layer_normalization=True)
        self.policy = QPolicy(self.spec, self.settings, maker, encoder, network)
        own = self.settings
        self.reward_offset = RewardOffset(name="reward_offset")
        self.reward_unit = RewardUnit(lambda: own.normalize_rewards, name="reward_unit")
        self._finish()

    def user_layers(self) -> dict[str, Any]:
        return {"encoder": self.policy.user_encoder(), "network": self.policy.user_network()}

    def targets(self, rollout: Rollout, features: Nest, states: Nest, primed: Tensor) -> Tensor:
        data = rollout.transitions
        self.reward_unit.update(data, self.reward_offset.value)
        next_q = self.policy.quantiles(self.policy.features(merge_axes(data.next_step), states)[0])
        best = self.policy.best(next_q, merge_axes(data.next_step.action_mask))
        return lambda_returns(
            self.reward_unit(data.reward),
            tf.reshape(of_action(next_q, best), data.reward.shape),
            data.terminated,
            data.truncated,
            self.coefficients["discount"],
            self.coefficients["q_lambda"],
        )

    def loss_terms(self, sequences: Batch) -> Logs:
        batch, features = merge_axes(sequences), self._features(sequences, training=True)
        q = of_action(self.policy.quantiles(features, training=True), batch.action)[:, 0]
        return {
            "loss": weighted_mean(0.5 * tf.square(q - batch.targets), batch.weight),
            "q_value": weighted_mean(q, batch.weight) * self.reward_unit.unit(),
        }
