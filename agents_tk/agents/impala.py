"""The importance-weighted actor-learner (Espeholt et al. 2018)."""

from typing import NamedTuple

import keras
import tensorflow as tf

from agents_tk.algorithms.actor_critic import LARGEST_LOG_RATIO, ActorCriticAgent
from agents_tk.algorithms.on_policy import Batch
from agents_tk.core.deferred import KERAS_PACKAGE
from agents_tk.core.tensors import merge_axes
from agents_tk.core.types import Logs, Nest, Rollout, Tensor
from agents_tk.maths import losses, returns
from agents_tk.settings.on_policy import IMPALASettings


class _Targets(NamedTuple):
    value: Tensor
    advantage: Tensor
    log_ratio: Tensor


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class IMPALA(ActorCriticAgent):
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

    settings_class = IMPALASettings
    settings: IMPALASettings
    log_names = ("loss", "policy_loss", "value_loss", "entropy", "approximate_kl")
    tolerates_lag = True

    def targets(self, rollout: Rollout, features: Nest, states: Nest, primed: Tensor) -> _Targets:
        data, hot = rollout.transitions, self.coefficients
        judged = self._judge(data, features, states)
        errors = returns.one_step_errors(*judged, data.terminated, hot["discount"])
        decays = tf.where(data.terminated | data.truncated, 0.0, hot["discount"])
        log_ratio = self._log_probs(data, features) - data.extras["log_prob"]
        ratios = tf.exp(log_ratio := tf.minimum(log_ratio, LARGEST_LOG_RATIO))
        corrections, advantages = returns.v_trace(
            errors, ratios, decays, hot["v_trace_lambda"], hot["ratio_clip"]
        )
        if (weight := hot["upgo_coefficient"]) is not None:
            upgoing = returns.upgoing_advantages(errors, decays)
            advantages += weight * tf.minimum(ratios, 1.0) * upgoing
        return _Targets(judged.values + corrections, advantages, log_ratio)

    def loss_terms(self, sequences: Batch) -> Logs:
        batch, (distribution, value) = merge_axes(sequences), self._replayed(sequences)
        rows = {
            "policy_loss": -distribution.log_prob(batch.action) * batch.targets.advantage,
            "value_loss": tf.square(value - batch.targets.value),
            "entropy": distribution.entropy(),
            "approximate_kl": losses.approximate_kl(batch.targets.log_ratio),
        }
        return self._summed(rows, batch.weight)
