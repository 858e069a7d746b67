"""The parallelised Q-network (Gallici et al. 2024)."""

import tensorflow as tf

from agents_tk import maths
from agents_tk.algorithms import (
    Batch,
    LayerMaker,
    Logs,
    OnPolicy,
    QPolicy,
    RewardOffset,
    RewardUnit,
    Tensor,
    Trajectory,
    Transition,
)
from agents_tk.settings.replay import PQNSettings


class PQN(OnPolicy):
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

    Settings = PQNSettings
    settings: PQNSettings
    policy: QPolicy

    def make_policy(self) -> QPolicy:
        self.layer_maker = LayerMaker(self.seed, layer_normalization=True)
        return QPolicy(self.spec, self.settings, self.layer_maker, **self.user_networks())

    def make_networks(self) -> None:
        settings = self.settings
        self.reward_offset = RewardOffset(name="reward_offset")
        self.reward_unit = RewardUnit(lambda: settings.normalize_rewards, name="reward_unit")
        self.policy.value_scale = lambda: (self.reward_unit.unit(), self._offset_return())

    def scale_rewards(self, transitions: Transition) -> Tensor:
        self.reward_unit.update(transitions, self.reward_offset.value)
        return self.reward_unit(transitions.reward)

    def targets(self, rollout: Trajectory) -> Tensor:
        next_q = self.policy.quantiles(self.next_features(rollout))
        best = self.policy.best(next_q, maths.merge_axes(rollout.next_step.action_mask))
        return maths.lambda_returns(
            rollout.reward,
            tf.reshape(maths.of_action(next_q, best), rollout.reward.shape),
            rollout.terminated,
            rollout.truncated,
            self.settings.discount,
            self.settings.q_lambda,
        )

    def loss(self, batch: Batch) -> Logs:
        q = maths.of_action(self.policy.quantiles(batch.features, training=True), batch.action)[
            :, 0
        ]
        return {"loss": 0.5 * tf.square(q - batch.targets), "q_value": q * self.reward_unit.unit()}
