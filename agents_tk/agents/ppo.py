"""Proximal policy optimization (Schulman et al. 2017)."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from agents_tk import losses
from agents_tk.agents.base import EnvLike
from agents_tk.agents.on_policy import Batch, OnPolicyAgent
from agents_tk.deferred import KERAS_PACKAGE
from agents_tk.networks.inspection import has_training_mode
from agents_tk.networks.normalization import RewardScaler
from agents_tk.policies.actor_critic import ActorCritic
from agents_tk.returns import generalized_advantages
from agents_tk.settings import PPOSettings
from agents_tk.specs import EnvSpec
from agents_tk.tensors import count_to, map_nest, merge_axes, run_if, split_axes, weighted_mean
from agents_tk.types import Logs, Nest, Rollout, Tensor, Transition

KL_TOLERANCE = 1.5
# Far outside any clip range. It keeps an overflow from turning the gradient into NaN.
LARGEST_LOG_RATIO = 20.0


class _Estimates(NamedTuple):
    """What the policy that acted made of each step."""

    log_prob: Tensor
    value: Tensor
    advantage: Tensor


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class PPO(OnPolicyAgent):
    """Proximal policy optimization, for any fixed-shape observation and action.

    Args:
        env: Any env that `fit` takes, or an `EnvSpec`. Only its spec is kept.
        seed: Fixes the weights and all of training. None picks one, and keeps it as `seed`.
        encoder: A Keras model from the observation to features for the actor and the critic.
        network: A Keras model that replaces both, and returns `(action_outputs, value)`. It reads
            the features if there is an `encoder` or a memory, and otherwise the observation.
        **settings: Any of the settings below.

    Settings:
    """

    settings_class = PPOSettings
    settings: PPOSettings
    policy: ActorCritic
    log_names = (
        "loss",
        "policy_loss",
        "value_loss",
        "entropy",
        "approximate_kl",
        "clip_fraction",
    )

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
        self.policy = ActorCritic(
            self.spec, self.settings, self.seed, encoder, network, self.settings.initial_log_std
        )
        self.reward_scaler = RewardScaler(name="reward_scaler")
        self._finish()

    def user_layers(self) -> dict[str, Any]:
        return {"encoder": self.policy.user_encoder(), "network": self.policy.network}

    def targets(self, rollout: Rollout, features: Nest, states: Nest, primed: Tensor) -> _Estimates:
        data, policy, discount = rollout.transitions, self.policy, self.coefficients["discount"]
        length, rewards = data.valid.shape[0], data.reward
        if self.settings.normalize_rewards:
            weights = tf.cast(data.valid, tf.float32)
            self.reward_scaler.update(rewards, data.terminated | data.truncated, weights, discount)
            rewards = self.reward_scaler(rewards)
        values = split_axes(policy.value(features), length)
        advantages = generalized_advantages(
            rewards,
            values,
            self._next_values(data, values, states),
            data.terminated,
            data.truncated,
            discount,
            self.coefficients["gae_lambda"],
        )

        def log_probs_now() -> Tensor:
            mask, action = merge_axes((data.step.action_mask, data.action))
            distribution, _ = policy.distribution_and_value(features, mask)
            return tf.reshape(distribution.log_prob(action), data.valid.shape)

        # Priming has moved the policy, and the ratio must start from 1 all the same.
        log_probs = run_if(~primed, log_probs_now, data.extras["log_prob"])
        return _Estimates(log_probs, values, advantages)

    def loss_terms(self, sequences: Batch) -> Logs:
        policy, hot, batch = self.policy, self.coefficients, merge_axes(sequences)
        features, old = self._features(sequences, training=False), batch.targets
        distribution, value = policy.distribution_and_value(features, batch.step.action_mask)
        if has_training_mode(policy):
            # The ratio must compare the policy as it acts, so Dropout and BatchNormalization
            # train through the critic's pass alone.
            value = policy.value(self._features(sequences, training=True), training=True)

        log_ratio = distribution.log_prob(batch.action) - old.log_prob
        log_ratio = tf.minimum(log_ratio, LARGEST_LOG_RATIO)
        ratio = tf.exp(log_ratio)
        advantage = losses.standardize(old.advantage, batch.weight)
        target = old.value + old.advantage
        rows = {
            "policy_loss": losses.clipped_surrogate(
                ratio, advantage, hot["clip_range"], hot["dual_clip"]
            ),
            "value_loss": losses.value_error(value, target, old.value, hot["value_clip_range"]),
            "entropy": distribution.entropy(),
            "approximate_kl": losses.approximate_kl(log_ratio),
            "clip_fraction": tf.cast(tf.abs(ratio - 1) > hot["clip_range"], tf.float32),
        }
        logs = {name: weighted_mean(values, batch.weight) for name, values in rows.items()}
        logs["loss"] = logs["policy_loss"] + hot["value_coefficient"] * logs["value_loss"]
        logs["loss"] -= hot["entropy_coefficient"] * logs["entropy"]
        return logs

    def may_update(self, logs: Logs) -> Tensor | bool:
        target_kl = self.coefficients["target_kl"]
        return target_kl is None or logs["approximate_kl"] <= KL_TOLERANCE * target_kl

    def _next_values(self, data: Transition, values: Tensor, states: Nest) -> Tensor:
        """Most successors are the next row. Each pass values one of the others for every env."""
        length, num_envs = values.shape
        rows, successors = tf.range(length)[:, None], (merge_axes(data.next_step), states)

        def judge(pending: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
            row = tf.reduce_max(tf.where(pending, rows, -1), axis=0)
            places = tf.maximum(row, 0) * num_envs + count_to(num_envs)
            features, _ = self.policy.features(
                *map_nest(lambda x: tf.gather(x, places), successors)
            )
            return pending & (rows != row), tf.where(
                rows == row, self.policy.value(features), known
            )

        start = data.truncated | (rows == length - 1), tf.roll(values, -1, 0)
        return tf.while_loop(lambda pending, _: tf.reduce_any(pending), judge, start)[1]
