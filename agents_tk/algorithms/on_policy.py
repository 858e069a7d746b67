"""What agents share that learn from each rollout in minibatches, and then drop it."""

import abc
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from agents_tk.algorithms import anchoring, gradients
from agents_tk.algorithms.agent import Agent
from agents_tk.core.randomness import permutations
from agents_tk.core.replicas import part_of
from agents_tk.core.tensors import map_nest, merge_axes, run_if
from agents_tk.core.types import Logs, Nest, Rollout, Seed, Tensor, TimeStep
from agents_tk.networks.user_layers import penalties
from agents_tk.settings.on_policy import OnPolicySettings

STEPS_PER_ROLLOUT = 2048
SHORTEST_DEFAULT_ROLLOUT = 16
STEPS_PER_MINIBATCH = 256
MOST_DEFAULT_MINIBATCHES = 32


class Batch(NamedTuple):
    """Steps of a rollout, with what an algorithm's loss needs of each."""

    step: TimeStep
    state: Nest  # The policy's memory before the step.
    action: Nest
    targets: Nest
    weight: Tensor

    def part(self, number: Tensor, count: int) -> tuple[Tensor, "Batch"]:
        """Returns a replica's share of the weight of `[T, B]` steps, and its sequences."""
        part = part_of(self, 1, number, count)
        share = tf.math.divide_no_nan(tf.reduce_sum(part.weight), tf.reduce_sum(self.weight))
        return share, part

    def sequences(self) -> tuple[TimeStep, Nest, Nest, Tensor]:
        """Returns the `[T, B]` steps, the memory before them, their actions and their weights."""
        return self.step, map_nest(lambda x: x[0], self.state), self.action, merge_axes(self.weight)


class OnPolicyAgent(Agent):
    """An algorithm is a subclass with `targets` and `loss_terms`."""

    settings: OnPolicySettings

    @abc.abstractmethod
    def targets(self, rollout: Rollout, features: Nest, states: Nest, primed: Tensor) -> Nest:
        """Returns `[T, B]` values for the loss, from the `[T * B]` features of a rollout.

        `states` is the memory after each step. A successor is judged with it, even at a time limit.
        Unless `primed`, the observation statistics have changed since the policy acted.
        """

    @abc.abstractmethod
    def loss_terms(self, sequences: Batch) -> Logs:
        """Returns the `loss` of `[T, B]` steps, and anything else to log."""

    def as_minibatch(self, sequences: Batch) -> Batch:
        """Does whatever needs a whole minibatch, before replicas share it out."""
        return sequences

    def may_update(self, logs: Logs) -> Tensor | bool:
        """Whether to apply this minibatch's update and go on to the next."""
        return True

    def prepare(self, num_envs: int) -> int:
        default = max(SHORTEST_DEFAULT_ROLLOUT, STEPS_PER_ROLLOUT // num_envs)
        length = self.settings.rollout_length or default
        self._plan_minibatches(length, num_envs)
        anchoring.prepare(self)
        return length

    def learn(self, rollout: Rollout, seed: Seed) -> tuple[Tensor, Logs]:
        data, normalizer = rollout.transitions, self.policy.normalizer
        observations = merge_axes(data.step.observation)
        weights = merge_axes(tf.cast(data.valid, tf.float32))
        # Statistics move only after the updates, so that the policy being updated starts out as
        # the one that acted. The exception is the first rollout, before which there are none.
        primed = normalizer.count > 0
        run_if(~primed, lambda: normalizer.update(observations, weights))
        length, num_envs = data.valid.shape
        result = self._optimize(self._estimate(rollout, primed), length, num_envs, seed)
        normalizer.update(observations, weights * tf.cast(primed, tf.float32))
        return result

    def _estimate(self, rollout: Rollout, primed: Tensor) -> Batch:
        """Returns the rollout as `[T * B]` rows with their targets."""
        data, num_envs = rollout.transitions, rollout.transitions.valid.shape[1]
        start = self.policy.memory_in(rollout.policy_state)
        features, states_after = self.policy.unroll(data.step, start, actions=data.action)
        states_before = map_nest(
            lambda first, after: tf.concat([first, after[:-num_envs]], axis=0),
            start,
            states_after,
        )
        targets = self.targets(rollout, features, states_after, primed)
        batch = Batch(data.step, (), data.action, targets, tf.cast(data.valid, tf.float32))
        return merge_axes(batch)._replace(state=states_before)

    def _features(self, sequences: Batch, training: bool) -> Nest:
        """Replays sequences from the memory that they began with, giving `[T * B]` features."""
        state = map_nest(lambda x: x[0], sequences.state)
        return self.policy.unroll(sequences.step, state, training, actions=sequences.action)[0]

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
        self, samples: Batch, length: int, num_envs: int, seed: Seed
    ) -> tuple[Tensor, Logs]:
        """Runs the epochs of minibatch updates. Returns their number, and their summed logs."""
        epochs = self.settings.update_epochs
        span, sequences, minibatches = self._plan_minibatches(length, num_envs)
        size, updates = sequences // minibatches, epochs * minibatches
        size -= size % self.replicas.count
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
            goes_on, logs = self._as_update(self._update)(batch)
            return done + 1, goes_on, map_nest(tf.add, sums, logs)

        start = (
            tf.constant(0),
            tf.constant(True),
            dict.fromkeys(self.log_names, tf.constant(0.0)),
        )
        done, _, sums = tf.while_loop(
            lambda done, goes_on, _: goes_on & (done < updates), update, start
        )
        return done, sums

    def _update(self, batch: Batch) -> tuple[Tensor, Logs]:
        (groups, logs), _ = self._on_replicas(self._differentiate, self.as_minibatch(batch))
        goes_on = self.may_update(logs)
        run_if(goes_on, lambda: gradients.apply(self, groups))
        return tf.convert_to_tensor(goes_on), logs

    def _differentiate(self, batch: Batch, replica: Tensor | None) -> Nest:
        with tf.GradientTape() as tape:
            logs = self.loss_terms(batch)
            logs["loss"] += penalties(self.policy)
        groups = gradients.differentiate(self, tape, logs["loss"], self)
        return (anchoring.with_pull(self, groups, batch.sequences), logs), ()
