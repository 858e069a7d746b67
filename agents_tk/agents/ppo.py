"""Proximal policy optimization (Schulman et al. 2017)."""

import math
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from agents_tk import losses
from agents_tk.agents.base import Agent, EnvLike
from agents_tk.deferred import KERAS_PACKAGE
from agents_tk.networks.inspection import has_training_mode
from agents_tk.networks.normalization import RewardScaler
from agents_tk.policies.actor_critic import ActorCritic
from agents_tk.returns import generalized_advantages
from agents_tk.settings import PPOSettings
from agents_tk.specs import EnvSpec
from agents_tk.tensors import map_nest, merge_axes, permutations, run_if, split_axes, weighted_mean
from agents_tk.types import Logs, Nest, Rollout, Seed, Tensor, TimeStep

STEPS_PER_ROLLOUT = 2048
SHORTEST_DEFAULT_ROLLOUT = 16
STEPS_PER_MINIBATCH = 256
MOST_DEFAULT_MINIBATCHES = 32
KL_TOLERANCE = 1.5
# Far outside any clip range. It keeps an overflow from turning the gradient into NaN.
LARGEST_LOG_RATIO = 20.0


class _Samples(NamedTuple):
    """What the loss needs of each step."""

    step: TimeStep
    state: Nest  # The policy's memory before the step.
    action: Nest
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    weight: Tensor


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class PPO(Agent):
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

    __doc__ = (__doc__ or "").rstrip(" ") + PPOSettings.describe()
    settings_class = PPOSettings
    settings: PPOSettings
    policy: ActorCritic
    log_names = ("loss", "policy_loss", "value_loss", "entropy", "approximate_kl", "clip_fraction")

    def __init__(
        self,
        env: EnvLike | EnvSpec,
        *,
        seed: int | None = None,
        encoder: keras.Layer | None = None,
        network: keras.Layer | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(env, seed, settings)
        self.policy = ActorCritic(
            self.spec, self.settings, self.seed, encoder, network, self.settings.initial_log_std
        )
        self.reward_scaler = RewardScaler(self.settings.discount, name="reward_scaler")
        self._finish()

    def user_layers(self) -> dict[str, keras.Layer | None]:
        return {"encoder": self.policy.user_encoder(), "network": self.policy.network}

    def plan_rollout(self, num_envs: int) -> int:
        default = max(SHORTEST_DEFAULT_ROLLOUT, STEPS_PER_ROLLOUT // num_envs)
        length = self.settings.rollout_length or default
        self._plan_minibatches(length, num_envs)
        return length

    def learn(self, rollout: Rollout, seed: Seed) -> Logs:
        data, normalizer = rollout.transitions, self.policy.normalizer
        observations = merge_axes(data.step.observation)
        weights = merge_axes(tf.cast(data.valid, tf.float32))
        # Statistics move only after the updates, so that the policy being updated starts out as
        # the one that acted. The exception is the first rollout, before which there are none.
        primed = normalizer.count > 0
        run_if(~primed, lambda: normalizer.update(observations, weights))
        length, num_envs = data.valid.shape
        logs = self._optimize(self._estimate(rollout, primed), length, num_envs, seed)
        normalizer.update(observations, weights * tf.cast(primed, tf.float32))
        return logs

    def _estimate(self, rollout: Rollout, primed: Tensor) -> _Samples:
        """Finds values and advantages, and returns the rollout as `[T * B]` samples."""
        data, policy, settings = rollout.transitions, self.policy, self.settings
        length, num_envs = data.valid.shape
        weights, rewards = tf.cast(data.valid, tf.float32), data.reward
        if settings.normalize_rewards:
            self.reward_scaler.update(rewards, data.terminated | data.truncated, weights)
            rewards = self.reward_scaler(rewards)

        features, states_after = policy.unroll(data.step, rollout.policy_state)
        # The successor is judged with the memory of its own episode, even at a time limit.
        next_features, _ = policy.features(merge_axes(data.next_step), states_after)
        values, next_values = split_axes(
            (policy.value(features), policy.value(next_features)), length
        )
        advantages = generalized_advantages(
            rewards,
            values,
            next_values,
            data.terminated,
            data.truncated,
            settings.discount,
            settings.gae_lambda,
        )
        states_before = map_nest(
            lambda first, after: tf.concat([first, after[:-num_envs]], axis=0),
            rollout.policy_state,
            states_after,
        )

        def log_probs_now() -> Tensor:
            mask, action = merge_axes((data.step.action_mask, data.action))
            distribution, _ = policy.distribution_and_value(features, mask)
            return tf.reshape(distribution.log_prob(action), (length, num_envs))

        # Priming has moved the policy, and the ratio must start from 1 all the same.
        log_probs = run_if(~primed, log_probs_now, data.extras["log_prob"])
        samples = _Samples(data.step, (), data.action, log_probs, values, advantages, weights)
        return merge_axes(samples)._replace(state=states_before)

    def _plan_minibatches(self, length: int, num_envs: int) -> tuple[int, int, int]:
        """Returns the length of a sequence, and the numbers of sequences and of minibatches.

        Minibatches are made of sequences, which without memory are single steps.
        """
        settings = self.settings
        pieces = math.ceil(length / settings.sequence_length) if settings.recurrent else length
        sequences = pieces * num_envs
        default = min(math.ceil(length * num_envs / STEPS_PER_MINIBATCH), MOST_DEFAULT_MINIBATCHES)
        minibatches = settings.minibatches or min(default, sequences)
        # Advantages are standardised in each minibatch, which takes at least two steps.
        if minibatches > min(sequences, length * num_envs // 2):
            unit = "sequence(s)" if settings.recurrent else "step(s), and each needs 2"
            raise ValueError(
                f"`minibatches` is {minibatches}, but {num_envs} env(s) with a `rollout_length` of "
                f"{length} give only {sequences} {unit}. Lower `minibatches`, or collect more."
            )
        return math.ceil(length / pieces), sequences, minibatches

    def _optimize(self, samples: _Samples, length: int, num_envs: int, seed: Seed) -> Logs:
        """Runs the epochs of minibatch updates, and returns their mean logs."""
        epochs, target_kl = self.settings.update_epochs, self.settings.target_kl
        span, sequences, minibatches = self._plan_minibatches(length, num_envs)
        size, updates = sequences // minibatches, epochs * minibatches
        # Sequences left over by the division sit out one epoch, and a different few the next.
        order = permutations(epochs, sequences, seed)
        order = tf.reshape(order[:, : size * minibatches], (updates, size))
        offsets = np.arange(span, dtype=np.int32)[:, None] * num_envs

        def update(done: Tensor, _: Tensor, sums: Logs) -> tuple[Tensor, Tensor, Logs]:
            piece, env = order[done] // num_envs, order[done] % num_envs
            rows = piece * span * num_envs + env + offsets
            # The last sequence of each env may be short, and is padded with weightless rows.
            inside = rows < length * num_envs
            batch = map_nest(lambda x: tf.gather(x, tf.where(inside, rows, 0)), samples)
            batch = batch._replace(weight=tf.where(inside, batch.weight, 0.0))
            with tf.GradientTape() as tape:
                logs = self._loss_terms(batch)
            gradients = self._gradients(tape, logs["loss"])
            close = target_kl is None or logs["approximate_kl"] <= KL_TOLERANCE * target_kl
            run_if(close, lambda: self.optimizer.apply(gradients, self.trainable_variables))
            return done + 1, tf.convert_to_tensor(close), map_nest(tf.add, sums, logs)

        start = tf.constant(0), tf.constant(True), dict.fromkeys(self.log_names, tf.constant(0.0))
        done, _, sums = tf.while_loop(
            lambda done, close, _: close & (done < updates), update, start
        )
        return map_nest(lambda total: total / tf.cast(done, tf.float32), sums)

    def _loss_terms(self, sequences: _Samples) -> Logs:
        """Returns the loss of `[T, B]` samples, and its parts."""
        policy, settings = self.policy, self.settings
        state = map_nest(lambda x: x[0], sequences.state)
        batch = merge_axes(sequences)
        features, _ = policy.unroll(sequences.step, state)
        distribution, value = policy.distribution_and_value(features, batch.step.action_mask)
        if has_training_mode(policy):
            # The ratio must compare the policy as it acts, so Dropout and BatchNormalization
            # train through the critic's pass alone.
            features, _ = policy.unroll(sequences.step, state, training=True)
            value = policy.value(features, training=True)

        log_ratio = distribution.log_prob(batch.action) - batch.log_prob
        log_ratio = tf.minimum(log_ratio, LARGEST_LOG_RATIO)
        ratio = tf.exp(log_ratio)
        advantage = losses.standardize(batch.advantage, batch.weight)
        target = batch.value + batch.advantage
        rows = {
            "policy_loss": losses.clipped_surrogate(
                ratio, advantage, settings.clip_range, settings.dual_clip
            ),
            "value_loss": losses.value_error(value, target, batch.value, settings.value_clip_range),
            "entropy": distribution.entropy(),
            "approximate_kl": losses.approximate_kl(log_ratio),
            "clip_fraction": tf.cast(tf.abs(ratio - 1) > settings.clip_range, tf.float32),
        }
        logs = {name: weighted_mean(values, batch.weight) for name, values in rows.items()}
        logs["loss"] = logs["policy_loss"] + settings.value_coefficient * logs["value_loss"]
        if settings.entropy_coefficient:
            logs["loss"] -= settings.entropy_coefficient * logs["entropy"]
        for penalty in policy.losses:
            logs["loss"] += tf.cast(tf.reduce_sum(penalty), tf.float32)
        return logs
