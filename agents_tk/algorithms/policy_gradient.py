"""What agents share that follow a policy gradient: their networks, and the critic's values."""

import contextlib
from collections.abc import Iterator

import keras
import tensorflow as tf

from agents_tk.algorithms.learning import Batch
from agents_tk.algorithms.on_policy import OnPolicy, Sequences, Trajectory
from agents_tk.core.tensors import count_to, map_nest, merge_axes, run_if, select, split_axes
from agents_tk.core.types import Logs, Nest, Rollout, Seed, Tensor, Transition
from agents_tk.envs.game import Game
from agents_tk.envs.source import EnvSource
from agents_tk.envs.versus import Versus
from agents_tk.maths.distributions import Distribution
from agents_tk.networks.inspection import has_training_mode
from agents_tk.networks.reward_scaling import RewardOffset, RewardScaler
from agents_tk.policies.actor_critic import ActorCritic
from agents_tk.settings.on_policy import PolicyGradientSettings


class PolicyGradient(OnPolicy):
    """The base class of on-policy algorithms with an actor and a critic, such as PPO.

    It is an `OnPolicy` agent whose policy is an `ActorCritic`, so it takes any action space. It
    scales the rewards to a size that suits the critic. A subclass must define `targets` and `loss`,
    and can build them from the methods below.

    Args:
        env: Any env that `fit` takes, or an `atk.EnvSpec`. The agent keeps only its spaces.
        seed: Fixes the initial weights and all of training. With None, the agent picks one.
        env_options: Keyword arguments for making an env that is given as an id or a function.
        **arguments: Your own `encoder` and `network`, as for `atk.PPO`, and any of the class's
            `Settings`, which by default are `PolicyGradientSettings`.

    Example:
        This is an actor-critic whose advantage is the one-step error.

        >>> class OneStep(atk.algorithms.PolicyGradient):
        ...     def targets(self, rollout):
        ...         values, next_values = self.values(rollout)
        ...         discount = self.settings.discount
        ...         errors = atk.maths.one_step_errors(
        ...             rollout.reward, values, next_values, rollout.terminated, discount
        ...         )
        ...         return errors, values + errors
        ...     def loss(self, batch):
        ...         advantage, target = batch.targets
        ...         distribution, value = self.distribution_and_value(batch)
        ...         return self.with_loss(batch, {
        ...             "policy_loss": -distribution.log_prob(batch.action) * advantage,
        ...             "value_loss": tf.square(value - target),
        ...             "entropy": distribution.entropy(),
        ...         })
        >>> agent = OneStep("CartPole-v1", seed=0, update_epochs=1)
        >>> agent.compile(run_eagerly=True)  # skips compiling, for so short a run
        >>> "policy_loss" in agent.train_on_rollout(agent.collect("CartPole-v1", 32))
        True
    """

    Settings = PolicyGradientSettings
    settings: PolicyGradientSettings
    policy: ActorCritic

    def make_policy(self) -> ActorCritic:
        return ActorCritic(self.spec, self.settings, self.layer_maker, **self.user_networks())

    def values(self, rollout: Trajectory) -> tuple[Tensor, Tensor]:
        """Runs the critic on every step of a rollout, and on the state that each step led to.

        Args:
            rollout: The `Trajectory` that `targets` was given.

        Returns:
            The pair `(values, next_values)`, each `[T, B]`, in the units of the scaled rewards.
            Where an episode has terminated and not been cut off, the next value has no meaning. The
            functions of `atk.maths` ignore it there.
        """
        values = self.policy.value(rollout.features, merge_axes(rollout.step.observation))
        values = split_axes(values, rollout.valid.shape[0])
        return values, self._next_values(rollout, values)

    def log_probs(self, rollout: Trajectory) -> Tensor:
        """Computes the log-probabilities of a rollout's actions under the present weights.

        Args:
            rollout: The `Trajectory` that `targets` was given.

        Returns:
            `[T, B]` floats.
        """
        mask, action = merge_axes((rollout.step.action_mask, rollout.action))
        distribution = self.policy.distribution(rollout.features, mask, action)
        return tf.reshape(distribution.log_prob(action), rollout.valid.shape)

    def old_log_probs(self, rollout: Trajectory) -> Tensor:
        """Returns the log-probabilities of a rollout's actions under the policy that took them.

        Use them as the denominator of a probability ratio, which then starts at 1. For the agent's
        first rollout they are computed again, because observations have only just begun to be
        normalised.

        Args:
            rollout: The `Trajectory` that `targets` was given.

        Returns:
            `[T, B]` floats.
        """
        return run_if(rollout.is_first, lambda: self.log_probs(rollout), rollout.extras["log_prob"])

    def distribution_and_value(self, batch: Batch) -> tuple[Distribution, Tensor]:
        """Runs the actor and the critic on a minibatch, with gradients.

        Args:
            batch: The `Batch` that `loss` was given.

        Returns:
            An `atk.maths.Distribution` over the actions, and the critic's `[N]` values. Actions
            that are masked have a probability of 0.
        """
        policy = self.policy
        distribution, value = policy.distribution_and_value(
            batch.features, batch.step, batch.action
        )
        if has_training_mode(policy):
            value = policy.value(batch.training_features, batch.step.observation, True)
        return distribution, value

    def with_loss(self, batch: Batch, terms: Logs) -> Logs:
        """Combines the three usual terms into the loss, with the weights in the settings.

        The loss is `policy_loss + value_coefficient * value_loss - entropy_coefficient * entropy`.

        Args:
            batch: The `Batch` that `loss` was given.
            terms: A dict with the keys "policy_loss", "value_loss" and "entropy". Any other keys
                are only logged. Each value is a scalar or has the shape `[N]`.

        Returns:
            The terms averaged to scalars, with the key "loss" added. Return this from `loss`.
        """
        logs, settings = self._averaged(terms | {"loss": 0.0}, batch), self.settings
        loss = logs["policy_loss"] + settings.value_coefficient * logs["value_loss"]
        return logs | {"loss": loss - settings.entropy_coefficient * logs["entropy"]}

    def scale_rewards(self, transitions: Transition) -> Tensor:
        data, is_on = transitions, self.settings.normalize_rewards
        if (rewards := self.policy.reward_parts(data.next_step.observation)) is not None:
            total = tf.reduce_sum(rewards, axis=2)
        else:
            rewards = total = data.reward - self.reward_offset.value if is_on else data.reward
        if not is_on:
            return rewards
        ended, weights = data.terminated | data.truncated, tf.cast(data.valid, tf.float32)
        self.reward_scaler.update(total, ended, weights, self.settings.discount)
        return self.reward_scaler(rewards)

    def require_playable(self, source: EnvSource) -> None:
        if isinstance(source.env, Game | Versus) and self.policy.value_shape:
            raise ValueError(
                "A game's reward parts would be the last mover's. Leave `reward_parts` out."
            )

    def warm_up_note(self, updates: int, last_start: int) -> str | None:
        if last_start >= (steps := self.settings.critic_warmup_steps):
            return None
        return (
            f"This `fit` was all warm-up, and has trained only the critic: the policy learns after "
            f"`critic_warmup_steps`, {steps:,}. Train for more steps, or lower that."
        )

    def prepare(self, num_envs: int, length: int | None = None) -> int:
        if self.settings.critic_warmup_steps and self.policy.network is not None:
            raise ValueError(
                "`critic_warmup_steps` needs a critic apart from the actor. Give your model as "
                "`encoder` and not as `network`, or leave the warm-up out."
            )
        return super().prepare(num_envs, length)

    def learn(self, rollout: Rollout, seed: Seed) -> tuple[Tensor, Tensor]:
        with self._held_in_warm_up(self.policy.normalizer.weights):
            return super().learn(rollout, seed)

    def raw_values(self, features: Nest, observation: Nest) -> Tensor:
        """Returns the critic's `[B]` values in the env's units, less any `reward_offset`."""
        values = self.policy.value(features, observation) * self.value_unit()
        return tf.reduce_sum(values, 1) if self.policy.value_shape else values

    def value_unit(self) -> Tensor | float:
        """Returns the return that a value of 1 stands for."""
        return self.reward_scaler.unit() if self.settings.normalize_rewards else 1.0

    def _make_state(self) -> None:
        self.reward_scaler = RewardScaler(name="reward_scaler")
        self.reward_offset = RewardOffset(name="reward_offset")
        # No offset is taken from reward parts.
        offset = (lambda: 0.0) if self.policy.value_shape else self._offset_return
        self.policy.value_scale = lambda: (self.value_unit(), offset())

    def _both_features(self, sequences: Sequences) -> tuple[Nest, Nest]:
        # A ratio must compare the policy as it acts, so Dropout and BatchNormalization train
        # through the critic's pass alone.
        features = self._features(sequences, training=False)
        differs = has_training_mode(self.policy)
        return features, self._features(sequences, training=True) if differs else features

    def _update(self, sequences: Sequences) -> tuple[Tensor, Logs]:
        critic = set(map(id, self.policy.critic_weights()))
        with self._held_in_warm_up([x for x in self.policy.weights if id(x) not in critic]):
            return super()._update(sequences)

    @contextlib.contextmanager
    def _held_in_warm_up(self, weights: list[keras.Variable]) -> Iterator[None]:
        """Undoes changes. After zeroed gradients, Adam's first real steps would be too long."""
        held = weights if (steps := self.settings.critic_warmup_steps) else []
        before = [tf.identity(weight.value) for weight in held]
        yield
        for weight, value in zip(held, before, strict=True):
            weight.assign(tf.where(self.env_steps.value < steps, value, weight.value))

    def _next_values(self, data: Trajectory, values: Tensor) -> Tensor:
        """Most successors are the next row. Each pass values one of the others for every env."""
        length, num_envs = data.valid.shape
        rows, successors = tf.range(length)[:, None], (merge_axes(data.next_step), data.memory)

        def evaluate(pending: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
            row = tf.reduce_max(tf.where(pending, rows, -1), axis=0)
            places = tf.maximum(row, 0) * num_envs + count_to(num_envs)
            step, state = map_nest(lambda x: tf.gather(x, places), successors)
            value = self.policy.value(self.policy.features(step, state)[0], step.observation)
            return pending & (rows != row), select(rows == row, value[None], known)

        start = data.truncated | (rows == length - 1), tf.roll(values, -1, 0)
        return tf.while_loop(lambda pending, _: tf.reduce_any(pending), evaluate, start)[1]
