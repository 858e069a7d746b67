"""What agents share that learn from each rollout in minibatches, and then drop it."""

import abc
import functools
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from agents_tk.algorithms.agent import Agent
from agents_tk.algorithms.learning import Batch
from agents_tk.core.randomness import permutations
from agents_tk.core.replicas import part_of
from agents_tk.core.tensors import (
    map_nest,
    merge_axes,
    run_if,
    split_axes,
    take_rows,
    weighted_mean,
)
from agents_tk.core.types import Logs, Nest, Rollout, Seed, Tensor, TimeStep, Transition
from agents_tk.networks.user_layers import penalties
from agents_tk.settings.on_policy import OnPolicySettings

STEPS_PER_ROLLOUT = 2048
SHORTEST_DEFAULT_ROLLOUT = 16
STEPS_PER_MINIBATCH = 256
MOST_DEFAULT_MINIBATCHES = 32


class Trajectory(NamedTuple):
    """A rollout of T steps in B envs, as an on-policy agent's `targets` method receives it.

    It has the fields of a `Transition`, whose first axes are `[T, B]`, and three more.

    Attributes:
        step: The `TimeStep` in which each action was taken.
        action: The actions, in the policy's own form. See `Transition`.
        reward: The rewards, as the agent's `scale_rewards` has returned them.
        terminated: True where the episode reached a terminal state.
        truncated: True where a time limit cut the episode off.
        next_step: The `TimeStep` that each action led to, even where the env was then reset.
        extras: What the policy recorded as it acted. An `ActorCritic` records "log_prob".
        valid: False for a row that is no real step, and that the loss will give no weight.
        features: The `[T * B]` features of `step`, under the present weights.
        memory: The policy's memory after each of the `[T * B]` steps, or `()` if it has none. It is
            needed to compute the features of `next_step`.
        is_first: A scalar that is True for the agent's first rollout. That rollout was played
            before there were statistics to normalise the observations with.

    Example:
        >>> class Inspected(atk.PPO):
        ...     def targets(self, rollout):
        ...         print(rollout.reward.shape, rollout.features.shape)
        ...         return super().targets(rollout)
        >>> agent = Inspected("CartPole-v1", seed=0, update_epochs=1)
        >>> agent.compile(run_eagerly=True)
        >>> logs = agent.train_on_rollout(agent.collect("CartPole-v1", 32))  # in 16 envs
        (2, 16) (32, 4)
    """

    step: TimeStep
    action: Nest
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    next_step: TimeStep
    extras: Nest
    valid: Tensor
    features: Nest
    memory: Nest
    is_first: Tensor


class Sequences(NamedTuple):
    """`[T, B]` steps of a rollout, with what the loss needs of each."""

    step: TimeStep
    state: Nest  # The policy's memory before the step.
    action: Nest
    targets: Nest
    weight: Tensor

    def part(self, number: Tensor, count: int) -> tuple[Tensor, "Sequences"]:
        """Returns a replica's share of the weight, and its sequences."""
        part = part_of(self, 1, number, count)
        share = tf.math.divide_no_nan(tf.reduce_sum(part.weight), tf.reduce_sum(self.weight))
        return share, part

    def first_state(self) -> Nest:
        return map_nest(lambda x: x[0], self.state)


class OnPolicy(Agent):
    """The base class of algorithms that learn from each rollout and then discard it.

    A subclass must define `make_policy`, `targets` and `loss`. For each rollout, the agent calls
    `scale_rewards` and `targets` once. It then makes `update_epochs` passes over the steps, in
    shuffled minibatches. For each minibatch it calls `loss`, clips the gradient and steps the
    optimizer.

    Rewards are not scaled unless you override `scale_rewards`. For an algorithm with an actor and a
    critic, `PolicyGradient` does more of the work. `make_policy`, `make_networks` and the methods
    for training and acting are those of `atk.Agent`.

    Args:
        env: Any env that `fit` takes, or an `atk.EnvSpec`. The agent keeps only its spaces.
        seed: Fixes the initial weights and all of training. With None, the agent picks one.
        env_options: Keyword arguments for making an env that is given as an id or a function.
        **arguments: Your own `encoder` and `network`, and any of the class's `Settings`, which by
            default are `OnPolicySettings`.

    Example:
        This is one-step Q-learning without a replay buffer.

        >>> from agents_tk import algorithms, maths
        >>> class QLearning(algorithms.OnPolicy):
        ...     class Settings(algorithms.EpsilonGreedySettings, algorithms.OnPolicySettings):
        ...         update_epochs = 1
        ...     def make_policy(self):
        ...         given = self.user_networks()
        ...         return algorithms.QPolicy(self.spec, self.settings, self.layer_maker, **given)
        ...     def targets(self, rollout):
        ...         best = tf.reduce_max(self.policy.q_values(self.next_features(rollout)), axis=1)
        ...         ahead = self.settings.discount * tf.reshape(best, rollout.reward.shape)
        ...         return rollout.reward + tf.where(rollout.terminated, 0.0, ahead)
        ...     def loss(self, batch):
        ...         q = maths.of_action(self.policy.q_values(batch.features), batch.action)
        ...         return {"loss": tf.square(q - batch.targets), "q_value": q}
        >>> agent = QLearning("CartPole-v1", seed=0)
        >>> agent.compile(run_eagerly=True)  # skips compiling, for so short a run
        >>> "q_value" in agent.train_on_rollout(agent.collect("CartPole-v1", 32))
        True
    """

    Settings = OnPolicySettings
    settings: OnPolicySettings

    @abc.abstractmethod
    def targets(self, rollout: Trajectory) -> Nest:
        """Computes what the loss needs from a whole rollout, such as returns and advantages.

        A subclass must define this. It runs once for each rollout, before any update. No gradient
        flows through its result.

        Args:
            rollout: A `Trajectory` of T steps in B envs.

        Returns:
            A tensor, or any dicts and tuples of tensors, whose first axes are `[T, B]`. `loss`
            receives the minibatch's rows of them as `batch.targets`.
        """

    @abc.abstractmethod
    def loss(self, batch: Batch) -> Logs:
        """Computes the loss of one minibatch. A subclass must define this.

        Args:
            batch: A `Batch` of N rows.

        Returns:
            A dict. Its "loss" is minimised, and every key is logged. Each value is a scalar or has
            the shape `[N]`. The agent averages the rows, and leaves out any padding.
        """

    def scale_rewards(self, transitions: Transition) -> Tensor:
        """Returns the rewards that `targets` will see. By default they are unchanged.

        Args:
            transitions: The rollout's `Transition`, whose first axes are `[T, B]`.

        Returns:
            The `[T, B]` rewards.
        """
        return transitions.reward

    def next_features(self, rollout: Trajectory) -> Nest:
        """Computes the policy's features of the state that each action led to.

        At the end of an episode, these are the features of its final observation.

        Args:
            rollout: The `Trajectory` that `targets` was given.

        Returns:
            Features with `T * B` rows.
        """
        return self.policy.features(merge_axes(rollout.next_step), rollout.memory)[0]

    def minibatch_targets(self, targets: Nest, weight: Tensor) -> Nest:
        """Adjusts the targets of one minibatch before `loss`. By default they are unchanged.

        PPO overrides this to standardise its advantages. Under `tf.distribute`, it sees the whole
        minibatch, before the rows are shared among the replicas.

        Args:
            targets: The minibatch's N rows of the result of `targets`.
            weight: The `[N]` weights of the rows, which are 0 for padding.

        Returns:
            What `loss` receives as `batch.targets`.
        """
        return targets

    def rollout_logs(self, targets: Nest, weight: Tensor) -> Logs:
        """Computes figures to log once for each rollout. By default there are none.

        Args:
            targets: The result of `targets`, reshaped to `T * B` rows.
            weight: The weights of those rows, which are 0 where a row is not `valid`.

        Returns:
            A dict of scalars.
        """
        return {}

    def may_update(self, logs: Logs) -> Tensor | bool:
        """Decides whether to apply a minibatch's update. By default it is always applied.

        PPO overrides this to stop early when the KL divergence has grown too large.

        Args:
            logs: The result of `loss` for this minibatch, averaged to scalars.

        Returns:
            A boolean. False skips this update, and all the remaining updates of the rollout.
        """
        return True

    def prepare(self, num_envs: int, length: int | None = None) -> int:
        default = max(SHORTEST_DEFAULT_ROLLOUT, STEPS_PER_ROLLOUT // num_envs)
        length = length or self.settings.rollout_length or default
        self._plan_minibatches(length, num_envs)
        self._prepare_anchor()
        return length

    def learn(self, rollout: Rollout, seed: Seed) -> tuple[Tensor, Tensor]:
        data, normalizer = rollout.transitions, self.policy.normalizer
        observations = merge_axes(data.step.observation)
        weights = merge_axes(tf.cast(data.valid, tf.float32))
        # Statistics move only after the updates, so that the policy being updated starts out as
        # the one that acted. The exception is the first rollout, before which there are none.
        primed = normalizer.count > 0
        run_if(~primed, lambda: normalizer.update(observations, weights))
        length, num_envs = data.valid.shape
        samples = self._estimate(rollout, ~primed)
        updates, sums = self._optimize(samples, length, num_envs, seed)
        if logs := self.rollout_logs(samples.targets, samples.weight):
            sums += self.log_vector.pack(logs) * tf.cast(updates, tf.float32)
        normalizer.update(observations, weights * tf.cast(primed, tf.float32))
        return updates, sums

    def _estimate(self, rollout: Rollout, is_first: Tensor) -> Sequences:
        """Returns the rollout as `[T * B]` rows with their targets."""
        data, size = rollout.transitions, rollout.transitions.valid.shape
        start = self.policy.memory_in(rollout.policy_state)
        unroll = self._as_update(self.policy.unroll)
        features, after = unroll(data.step, start, actions=data.action)
        before = map_nest(lambda first, x: tf.concat([first, x[: -size[1]]], axis=0), start, after)
        data = data._replace(reward=self.scale_rewards(data))
        targets = self.targets(Trajectory(*data, features, after, is_first))
        shapes = [getattr(x, "shape", ()) for x in tf.nest.flatten(targets)]
        if not all(size.is_compatible_with(shape[:2]) for shape in shapes):
            raise ValueError(
                f"Each of `{type(self).__name__}.targets` must begin with the rollout's axes, "
                f"{tuple(size)}. Received: {list(map(tuple, shapes))}. "
                "`maths.split_axes` reshapes rows."
            )
        rows = Sequences(data.step, (), data.action, targets, tf.cast(data.valid, tf.float32))
        return merge_axes(rows)._replace(state=before)

    def _features(self, sequences: Sequences, training: bool) -> Nest:
        """Replays sequences from the memory that they began with, giving `[T * B]` features."""
        state = sequences.first_state()
        return self.policy.unroll(sequences.step, state, training, actions=sequences.action)[0]

    def _both_features(self, sequences: Sequences) -> tuple[Nest, Nest]:
        """Returns the `features` and the `training_features` of a batch."""
        return (features := self._features(sequences, training=True)), features

    def _plan_minibatches(self, length: int, num_envs: int) -> tuple[int, int, int]:
        """Returns the length of a sequence, and the numbers of sequences and of minibatches.

        Minibatches are made of sequences, which without memory are single steps.
        """
        settings = self.settings
        pieces = math.ceil(length / settings.sequence_length) if settings.recurrent else length
        sequences = pieces * num_envs
        default = min(math.ceil(length * num_envs / STEPS_PER_MINIBATCH), MOST_DEFAULT_MINIBATCHES)
        minibatches = settings.minibatches or max(min(default, sequences // self.replicas.count), 1)
        # Advantages are standardised in each minibatch, which takes at least two steps.
        if length * num_envs < 2 or sequences < self.replicas.count:
            raise ValueError(
                f"{num_envs} env(s) with a `rollout_length` of {length} give too few steps for an "
                "update. Raise `rollout_length` or `num_envs`."
            )
        if minibatches > min(sequences // self.replicas.count, length * num_envs // 2):
            unit = "sequence(s)" if settings.recurrent else "step(s), and each needs 2"
            raise ValueError(
                f"`minibatches` is {minibatches}, but {num_envs} env(s) with a `rollout_length` of "
                f"{length} give only {sequences} {unit}. Lower `minibatches`, or collect more."
            )
        return math.ceil(length / pieces), sequences, minibatches

    def _optimize(
        self, samples: Sequences, length: int, num_envs: int, seed: Seed
    ) -> tuple[Tensor, Tensor]:
        """Runs the epochs of minibatch updates. Returns their number, and their summed logs."""
        epochs = self.settings.update_epochs
        span, sequences, minibatches = self._plan_minibatches(length, num_envs)
        size, updates = sequences // minibatches, epochs * minibatches
        size -= size % self.replicas.count
        # Sequences left over by the division sit out one epoch, and a different few the next.
        order = permutations(epochs, sequences, seed)
        order = tf.reshape(order[:, : size * minibatches], (updates, size))
        offsets = np.arange(span, dtype=np.int32)[:, None] * num_envs

        def update(done: Tensor, _: Tensor, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            piece, env = order[done] // num_envs, order[done] % num_envs
            rows = piece * span * num_envs + env + offsets
            # The last sequence of each env may be short, and is padded with weightless rows.
            inside = rows < length * num_envs
            batch = map_nest(lambda x: take_rows(x, tf.where(inside, rows, 0)), samples)
            batch = batch._replace(weight=tf.where(inside, batch.weight, 0.0))
            goes_on, logs = self._as_update(self._update)(batch)
            return done + 1, goes_on, sums + self.log_vector.pack(logs)

        start = tf.constant(0), tf.constant(True), self.log_vector.zeros()
        done, _, sums = tf.while_loop(
            lambda done, goes_on, _: goes_on & (done < updates), update, start
        )
        return done, sums

    def _update(self, sequences: Sequences) -> tuple[Tensor, Logs]:
        targets = self.minibatch_targets(*merge_axes((sequences.targets, sequences.weight)))
        sequences = sequences._replace(targets=split_axes(targets, sequences.weight.shape[0]))
        (groups, logs), _ = self._on_replicas(self._differentiate, sequences)
        goes_on = self.may_update(logs)
        run_if(goes_on, lambda: self._apply(groups))
        return tf.convert_to_tensor(goes_on), logs

    def _differentiate(self, sequences: Sequences, replica: Tensor | None) -> Nest:
        step, _, action, targets, weight = merge_axes(sequences)
        mean = functools.partial(weighted_mean, weights=weight)
        with tf.GradientTape() as tape:
            features, in_training = self._both_features(sequences)
            batch = Batch(features, step, action, targets, weight, mean, in_training)
            logs = self._averaged(self.loss(batch), batch)
            logs["loss"] += penalties(self)
        groups = self.gradients(tape, logs["loss"], self.trainable_variables)
        given = sequences.step, sequences.first_state(), sequences.action, weight
        return (self._anchored(groups, lambda: given), logs), ()
