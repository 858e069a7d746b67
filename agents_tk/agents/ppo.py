"""Proximal policy optimization (Schulman et al. 2017)."""

from typing import NamedTuple

import keras
import tensorflow as tf

from agents_tk.algorithms.actor_critic import LARGEST_LOG_RATIO, ActorCriticAgent
from agents_tk.algorithms.on_policy import Batch
from agents_tk.core.deferred import KERAS_PACKAGE
from agents_tk.core.tensors import merge_axes, run_if
from agents_tk.core.types import Logs, Nest, Rollout, Tensor
from agents_tk.maths import losses
from agents_tk.maths.returns import generalized_advantages
from agents_tk.settings.on_policy import PPOSettings

KL_TOLERANCE = 1.5


class _Estimates(NamedTuple):
    """What the policy that acted made of each step."""

    log_prob: Tensor
    value: Tensor
    advantage: Tensor


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class PPO(ActorCriticAgent):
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
    log_names = (
        "loss",
        "policy_loss",
        "value_loss",
        "entropy",
        "approximate_kl",
        "clip_fraction",
    )

    def targets(self, rollout: Rollout, features: Nest, states: Nest, primed: Tensor) -> _Estimates:
        data, hot = rollout.transitions, self.coefficients
        judged = self._judge(data, features, states)

        def estimate(rewards: Tensor, values: Tensor, next_values: Tensor) -> Tensor:
            rest = data.terminated, data.truncated, hot["discount"], hot["gae_lambda"]
            return generalized_advantages(rewards, values, next_values, *rest)

        if self.policy.value_shape:
            advantages = tf.stack(list(map(estimate, *(tf.unstack(x, axis=2) for x in judged))), 2)
        else:
            advantages = estimate(*judged)
        # Priming has moved the policy, and the ratio must start from 1 all the same.
        log_probs = run_if(
            ~primed, lambda: self._log_probs(data, features), data.extras["log_prob"]
        )
        return _Estimates(log_probs, judged.values, advantages)

    def as_minibatch(self, sequences: Batch) -> Batch:
        advantage = self._over_parts(sequences.targets.advantage)
        standardized = losses.standardize(*merge_axes((advantage, sequences.weight)))
        standardized = tf.reshape(standardized, sequences.weight.shape)
        return sequences._replace(targets=(sequences.targets, standardized))

    def loss_terms(self, sequences: Batch) -> Logs:
        hot, batch = self.coefficients, merge_axes(sequences)
        (old, advantage), (distribution, value) = batch.targets, self._replayed(sequences)
        log_ratio = distribution.log_prob(batch.action) - old.log_prob
        log_ratio = tf.minimum(log_ratio, LARGEST_LOG_RATIO)
        ratio, target = tf.exp(log_ratio), old.value + old.advantage
        rows = {
            "policy_loss": losses.clipped_surrogate(
                ratio, advantage, hot["clip_range"], hot["dual_clip"]
            ),
            "value_loss": self._over_parts(
                losses.value_error(value, target, old.value, hot["value_clip_range"])
            ),
            "entropy": distribution.entropy(),
            "approximate_kl": losses.approximate_kl(log_ratio),
            "clip_fraction": tf.cast(tf.abs(ratio - 1) > hot["clip_range"], tf.float32),
        }
        return self._summed(rows, batch.weight)

    def may_update(self, logs: Logs) -> Tensor | bool:
        target_kl = self.coefficients["target_kl"]
        return target_kl is None or logs["approximate_kl"] <= KL_TOLERANCE * target_kl

    def _over_parts(self, values: Tensor) -> Tensor:
        return tf.reduce_sum(values, axis=-1) if self.policy.value_shape else values
