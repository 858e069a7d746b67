"""Proximal policy optimization (Schulman et al. 2017)."""

from typing import NamedTuple

import tensorflow as tf

from agents_tk import maths
from agents_tk.algorithms import Batch, Logs, PolicyGradient, Tensor, Trajectory
from agents_tk.settings.on_policy import PPOSettings

KL_TOLERANCE = 1.5


class Estimates(NamedTuple):
    """What the policy that acted made of each step. With reward parts, values have a last axis."""

    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    standardized_advantage: Tensor = ()  # Within its minibatch, and summed over any parts.


class PPO(PolicyGradient):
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

    Settings = PPOSettings
    settings: PPOSettings

    def targets(self, rollout: Trajectory) -> Estimates:
        values, next_values = self.values(rollout)
        ends = rollout.terminated, rollout.truncated
        advantages = maths.generalized_advantages(
            rollout.reward,
            values,
            next_values,
            *ends,
            self.settings.discount,
            self.settings.gae_lambda,
        )
        return Estimates(self.old_log_probs(rollout), values, advantages)

    def minibatch_targets(self, targets: Estimates, weight: Tensor) -> Estimates:
        standardized = maths.standardize(_sum_parts(targets.advantage), weight)
        return targets._replace(standardized_advantage=standardized)

    def loss(self, batch: Batch) -> Logs:
        settings, old = self.settings, batch.targets
        distribution, value = self.distribution_and_value(batch)
        log_ratio = maths.log_ratio(distribution.log_prob(batch.action), old.log_prob)
        ratio, target = tf.exp(log_ratio), old.value + old.advantage
        terms = {
            "policy_loss": maths.clipped_surrogate(
                ratio, old.standardized_advantage, settings.clip_range, settings.dual_clip
            ),
            "value_loss": _sum_parts(
                maths.value_error(value, target, old.value, settings.value_clip_range)
            ),
            "entropy": distribution.entropy(),
            "approximate_kl": maths.approximate_kl(log_ratio),
            "clip_fraction": tf.cast(tf.abs(ratio - 1) > settings.clip_range, tf.float32),
        }
        return self.with_loss(batch, terms)

    def rollout_logs(self, targets: Estimates, weight: Tensor) -> Logs:
        value, advantage = _sum_parts(targets.value), _sum_parts(targets.advantage)
        return {"explained_variance": maths.explained_variance(value, value + advantage, weight)}

    def may_update(self, logs: Logs) -> Tensor | bool:
        target_kl = self.settings.target_kl
        return target_kl is None or logs["approximate_kl"] <= KL_TOLERANCE * target_kl


def _sum_parts(rows: Tensor) -> Tensor:
    return tf.reduce_sum(rows, axis=1) if rows.shape.rank > 1 else rows
