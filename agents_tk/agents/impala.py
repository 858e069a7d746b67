"""The importance-weighted actor-learner (Espeholt et al. 2018)."""

from typing import NamedTuple

import tensorflow as tf

from agents_tk import maths
from agents_tk.algorithms import Batch, Logs, PolicyGradient, Tensor, Trajectory
from agents_tk.settings.on_policy import IMPALASettings


class Targets(NamedTuple):
    """V-trace's, and the log of the present policy's probability over the acting one's."""

    value: Tensor
    advantage: Tensor
    log_ratio: Tensor


class IMPALA(PolicyGradient):
    """An actor-critic that corrects for older policies with V-trace, so that workers never wait.

    Args:
        env: Any env that `fit` takes, or an `EnvSpec`. Only its spec is kept.
        seed: Fixes the weights and all of training. None picks one, and keeps it as `seed`.
        encoder: A Keras model from the observation to features for the actor and the critic.
        network: A Keras model that replaces both, and returns `(action_outputs, value)`. It reads
            the features if there is an `encoder` or a memory, and otherwise the observation.
        **settings: Any of the settings below.

    Settings:
    """

    Settings = IMPALASettings
    settings: IMPALASettings
    tolerates_lag = True

    def targets(self, rollout: Trajectory) -> Targets:
        settings, (values, next_values) = self.settings, self.values(rollout)
        errors = maths.one_step_errors(
            rollout.reward, values, next_values, rollout.terminated, settings.discount
        )
        decays = tf.where(rollout.terminated | rollout.truncated, 0.0, settings.discount)
        log_ratio = maths.log_ratio(self.log_probs(rollout), rollout.extras["log_prob"])
        ratios = tf.exp(log_ratio)
        corrections, advantages = maths.v_trace(
            errors, ratios, decays, settings.v_trace_lambda, settings.ratio_clip
        )
        if (weight := settings.upgo_coefficient) is not None:
            upgoing = maths.upgoing_advantages(errors, decays)
            advantages += weight * tf.minimum(ratios, 1.0) * upgoing
        return Targets(values + corrections, advantages, log_ratio)

    def loss(self, batch: Batch) -> Logs:
        distribution, value = self.distribution_and_value(batch)
        terms = {
            "policy_loss": -distribution.log_prob(batch.action) * batch.targets.advantage,
            "value_loss": tf.square(value - batch.targets.value),
            "entropy": distribution.entropy(),
            "approximate_kl": maths.approximate_kl(batch.targets.log_ratio),
            "explained_variance": maths.explained_variance(
                value, batch.targets.value, batch.weight
            ),
        }
        return self.with_loss(batch, terms)
