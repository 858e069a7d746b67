"""What agents share that follow a policy gradient: their networks, and the critic's values."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from agents_tk.algorithms.agent import EnvLike
from agents_tk.algorithms.on_policy import Batch, OnPolicyAgent
from agents_tk.core.specs import EnvSpec
from agents_tk.core.tensors import count_to, map_nest, merge_axes, select, split_axes, weighted_mean
from agents_tk.core.types import Logs, Nest, Rollout, Seed, Tensor, Transition
from agents_tk.maths.distributions import Distribution
from agents_tk.networks.inspection import has_training_mode
from agents_tk.networks.reward_scaling import RewardOffset, RewardScaler
from agents_tk.policies.actor_critic import REWARD_PARTS, ActorCritic
from agents_tk.settings.on_policy import ActorCriticSettings

# Far outside any clip range. It keeps an overflow from turning the gradient into NaN.
LARGEST_LOG_RATIO = 20.0


class Judged(NamedTuple):
    """`[T, B]` rewards as they are learnt from, and the values before and after each.

    With reward parts, each has those on a last axis.
    """

    rewards: Tensor
    values: Tensor
    next_values: Tensor


class ActorCriticAgent(OnPolicyAgent):
    """An algorithm is a subclass with `targets`, and with `loss_terms` that end in `_summed`."""

    settings: ActorCriticSettings
    policy: ActorCritic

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
        self.policy = ActorCritic(self.spec, self.settings, self.seed, encoder, network)
        self.reward_scaler = RewardScaler(name="reward_scaler")
        self.reward_offset = RewardOffset(name="reward_offset")
        self._finish()

    def user_layers(self) -> dict[str, Any]:
        return {"encoder": self.policy.user_encoder(), "network": self.policy.network}

    def prepare(self, num_envs: int) -> int:
        if self.settings.critic_warmup_steps and self.policy.network is not None:
            raise ValueError(
                "`critic_warmup_steps` needs a critic apart from the actor. Give your model as "
                "`encoder` and not as `network`, or leave the warm-up out."
            )
        return super().prepare(num_envs)

    def learn(self, rollout: Rollout, seed: Seed) -> tuple[Tensor, Logs]:
        with self._held_in_warm_up(self.policy.normalizer.weights):
            return super().learn(rollout, seed)

    def raw_values(self, features: Nest, observation: Nest) -> Tensor:
        """Returns the critic's `[B]` values in the env's units, less any `reward_offset`."""
        values = self.policy.value(features, observation) * self.value_unit()
        return tf.reduce_sum(values, 1) if self.policy.value_shape else values

    def value_unit(self) -> Tensor | float:
        """Returns the return that a value of 1 stands for."""
        return self.reward_scaler.unit() if self.settings.normalize_rewards else 1.0

    def _update(self, batch: Batch) -> tuple[Tensor, Logs]:
        critic = set(map(id, self.policy.critic_weights()))
        with self._held_in_warm_up([x for x in self.policy.weights if id(x) not in critic]):
            return super()._update(batch)

    @contextlib.contextmanager
    def _held_in_warm_up(self, weights: list[keras.Variable]) -> Iterator[None]:
        """Undoes changes. After zeroed gradients, Adam's first real steps would be too long."""
        held = weights if (steps := self.settings.critic_warmup_steps) else []
        before = [tf.identity(weight.value) for weight in held]
        yield
        for weight, value in zip(held, before, strict=True):
            weight.assign(tf.where(self.env_steps.value < steps, value, weight.value))

    def _judge(self, data: Transition, features: Nest, states: Nest) -> Judged:
        rewards = total = data.reward
        if self.policy.value_shape:
            rewards = tf.cast(data.next_step.observation[REWARD_PARTS], tf.float32)
            total = tf.reduce_sum(rewards, axis=2)
        elif self.settings.normalize_rewards:
            rewards = total = rewards - self.reward_offset.value
        if self.settings.normalize_rewards:
            ended, weights = data.terminated | data.truncated, tf.cast(data.valid, tf.float32)
            self.reward_scaler.update(total, ended, weights, self.coefficients["discount"])
            rewards = self.reward_scaler(rewards)
        values = self.policy.value(features, merge_axes(data.step.observation))
        values = split_axes(values, data.valid.shape[0])
        return Judged(rewards, values, self._next_values(data, values, states))

    def _log_probs(self, data: Transition, features: Nest) -> Tensor:
        """Returns the `[T, B]` log-probabilities of the actions under the present policy."""
        mask, action = merge_axes((data.step.action_mask, data.action))
        return tf.reshape(
            self.policy.distribution(features, mask, action).log_prob(action), data.valid.shape
        )

    def _replayed(self, sequences: Batch) -> tuple[Distribution, Tensor]:
        """Returns the `[T * B]` distributions and values of a minibatch."""
        policy, features = self.policy, self._features(sequences, training=False)
        step, action = merge_axes((sequences.step, sequences.action))
        distribution, value = policy.distribution_and_value(features, step, action)
        if has_training_mode(policy):
            # A ratio must compare the policy as it acts, so Dropout and BatchNormalization train
            # through the critic's pass alone.
            value = policy.value(self._features(sequences, training=True), step.observation, True)
        return distribution, value

    def _summed(self, rows: Logs, weight: Tensor) -> Logs:
        """Averages each term, and adds the `loss`."""
        logs = {name: weighted_mean(values, weight) for name, values in rows.items()}
        loss = logs["policy_loss"] + self.coefficients["value_coefficient"] * logs["value_loss"]
        return logs | {"loss": loss - self.coefficients["entropy_coefficient"] * logs["entropy"]}

    def _next_values(self, data: Transition, values: Tensor, states: Nest) -> Tensor:
        """Most successors are the next row. Each pass values one of the others for every env."""
        length, num_envs = data.valid.shape
        rows, successors = tf.range(length)[:, None], (merge_axes(data.next_step), states)

        def judge(pending: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
            row = tf.reduce_max(tf.where(pending, rows, -1), axis=0)
            places = tf.maximum(row, 0) * num_envs + count_to(num_envs)
            step, state = map_nest(lambda x: tf.gather(x, places), successors)
            value = self.policy.value(self.policy.features(step, state)[0], step.observation)
            return pending & (rows != row), select(rows == row, value[None], known)

        start = data.truncated | (rows == length - 1), tf.roll(values, -1, 0)
        return tf.while_loop(lambda pending, _: tf.reduce_any(pending), judge, start)[1]
