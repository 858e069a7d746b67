"""What agents share that learn from a replay buffer, with target networks."""

import abc
import math
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from agents_tk.algorithms.compiling import Gradients
from agents_tk.algorithms.hindsight import Hindsight
from agents_tk.algorithms.learning import Batch
from agents_tk.algorithms.replay import Replay
from agents_tk.algorithms.replay_agent import ReplayAgent
from agents_tk.buffers.replay import Sample
from agents_tk.core.randomness import derive
from agents_tk.core.tensors import map_nest, run_if, split_axes
from agents_tk.core.types import Logs, Nest, Rollout, Seed, Tensor, TimeStep
from agents_tk.envs.goals import require_goals
from agents_tk.networks.reward_scaling import RewardOffset, RewardUnit
from agents_tk.networks.target import TargetWeights
from agents_tk.networks.user_layers import penalties
from agents_tk.settings.replay import OffPolicySettings
from agents_tk.training.learner import SAMPLE, iteration_seed
from agents_tk.training.own_loop import conformed


class Update(NamedTuple):
    """The gradients and logs of one optimizer step, as `OffPolicy.update` returns them.

    It is a named tuple, so `_replace` gives a changed copy.

    Attributes:
        gradients: Groups of gradients, as the agent's `gradients` method returns them. Join two
            results with the `|` operator.
        logs: A dict of scalars, which includes "loss".
        errors: The `[N]` TD errors, which set the priorities in prioritised replay. They are zeros
            if `loss` returns no "td_error".
        batch: The `Batch` that `loss` was given.

    Example:
        >>> agent = atk.DQN("CartPole-v1", seed=0)
        >>> agent.compile(run_eagerly=True)  # skips compiling, for so short a run
        >>> replay = agent.replay_buffer()
        >>> replay.add(agent.collect("CartPole-v1", 32))
        >>> update = agent.update(replay.sample(), seed=tf.constant([0, 0]))
        >>> sorted(update.logs), update.errors.shape
        (['loss', 'q_value'], TensorShape([128]))
    """

    gradients: Gradients
    logs: Logs
    errors: Tensor
    batch: Batch


class OffPolicy(ReplayAgent):
    """The base class of algorithms that learn from a replay buffer, such as DQN.

    A subclass must define `make_policy`, `targets` and `loss`. The agent stores each rollout in the
    buffer. Once the buffer holds `warmup_steps` steps, the agent makes `updates_per_step` updates
    for each new env step. An update draws a `Sample`, calls `targets` and `loss`, and steps the
    optimizer.

    The base class scales the rewards and keeps target weights. It also provides n-step returns,
    prioritised replay and learning from a dataset. `make_policy`, `make_networks` and the methods
    for training and acting are those of `atk.Agent`.

    Args:
        env: Any env or dataset that `fit` takes, or an `atk.EnvSpec`. The agent keeps only its
            spaces.
        seed: Fixes the initial weights and all of training. With None, the agent picks one.
        env_options: Keyword arguments for making an env that is given as an id or a function.
        **arguments: Your own `encoder` and `network`, and any of the class's `Settings`, which by
            default are `OffPolicySettings`.

    Attributes:
        target: The `TargetWeights` of the layers that `target_layers` returns.
        reward_unit: The `RewardUnit` that scales the rewards of each sample. Multiply a value by
            `reward_unit.unit()` to get back to the scale of the env's rewards.
        updates: A variable that counts the updates so far.

    Example:
        >>> from agents_tk import algorithms, maths
        >>> class PlainDQN(algorithms.OffPolicy):
        ...     class Settings(algorithms.EpsilonGreedySettings, algorithms.OffPolicySettings):
        ...         replay_capacity = 10_000
        ...     def make_policy(self):
        ...         given = self.user_networks()
        ...         return algorithms.QPolicy(self.spec, self.settings, self.layer_maker, **given)
        ...     def targets(self, sample, seed):
        ...         with self.target.in_use():
        ...             next_q = self.policy.q_values(self.next_features(sample))
        ...         return sample.reward + sample.discount * tf.reduce_max(next_q, axis=1)
        ...     def loss(self, batch):
        ...         q = maths.of_action(self.policy.q_values(batch.features), batch.action)
        ...         return {"loss": tf.square(q - batch.targets), "q_value": q}
        >>> agent = PlainDQN("CartPole-v1", seed=0)
        >>> agent.compile(run_eagerly=True)  # skips compiling, for so short a run
        >>> replay = agent.replay_buffer()
        >>> replay.add(agent.collect("CartPole-v1", 32))
        >>> sorted(agent.train_on_batch(replay.sample()))
        ['loss', 'q_value']
    """

    Settings = OffPolicySettings
    settings: OffPolicySettings
    replays = tolerates_lag = learns_from_logs = True

    @abc.abstractmethod
    def targets(self, sample: Sample, seed: Seed) -> Nest:
        """Computes what the loss needs from a sample, such as TD targets.

        A subclass must define this. No gradient flows through its result.

        Args:
            sample: A `Sample` of N rows.
            seed: A seed for any random draws. `atk.maths.derive` makes more seeds from it.

        Returns:
            A tensor, or any dicts and tuples of tensors, with N rows each. `loss` receives them as
            `batch.targets`.
        """

    @abc.abstractmethod
    def loss(self, batch: Batch) -> Logs:
        """Computes the loss of one sample. A subclass must define this.

        Args:
            batch: A `Batch` of N rows.

        Returns:
            A dict. Its "loss" is minimised, and its keys are logged. Each value is a scalar or has
            the shape `[N]`, and the agent averages the rows by their weights. The key "td_error" is
            not logged. Its `[N]` values set the priorities, so `prioritized=True` requires it.
        """

    def features(self, sample: Sample, training: bool = False) -> Nest:
        """Computes the policy's features of the states in which a sample's actions were taken.

        Args:
            sample: A `Sample` of N rows.
            training: Whether layers such as `Dropout` run in training mode.

        Returns:
            Features with N rows.
        """
        features, _ = self._unroll(sample.steps, self._burn_in(sample), training=training)
        return map_nest(lambda x: x[: sample.weight.shape[0]], features)

    def next_features(self, sample: Sample) -> Nest:
        """Computes the policy's features of `sample.next_step`, whose value a target needs.

        Call it inside `with self.target.in_use():` to use the encoder's target weights.

        Args:
            sample: A `Sample` of N rows.

        Returns:
            Features with N rows.
        """
        state = ()
        if self.settings.recurrent:
            _, states = self._unroll(sample.steps, self._burn_in(sample))
            state = map_nest(lambda x: tf.gather(x, sample.last_row), states)
        elif sample.last_step:
            state = self.policy.frames_after(sample.last_step, sample.last_step.memory)
        return self.policy.features(sample.next_step, state)[0]

    def update(self, sample: Sample, seed: Seed) -> Update:
        """Calls `targets` and `loss`, and computes the gradients without applying them.

        Override this to train some layers with a second loss, as SAC does for its temperature. List
        those layers in `trained_apart`. Call `super().update`, compute the second loss under a
        `tf.GradientTape`, and pass it to `self.gradients`. Then return the update with both sets of
        gradients.

        Args:
            sample: A `Sample` of N rows.
            seed: A seed for any random draws.

        Returns:
            An `Update`, which the agent then applies.
        """
        targets, apart = self.targets(sample, seed), self.trained_apart()
        with tf.GradientTape() as tape:
            batch = self.batch_of(sample, self.features(sample, training=True), targets)
            logs, errors = self._loss_and_errors(batch)
            logs["loss"] += penalties(self, besides=apart)
        groups = self.gradients(tape, logs["loss"], self.variables_besides(*apart))
        return Update(groups, logs, errors, batch)

    def target_layers(self) -> list[keras.Layer]:
        """Returns the list of layers that have target weights. By default these are the policy's.

        Override this to add a layer that you have made in `make_networks`.
        """
        return [layer for layer in self.policy.layers if layer is not self.policy.normalizer]

    def trained_apart(self) -> list[keras.Layer]:
        """Returns the list of layers that `loss` must not train. By default it is empty.

        Override this if your `update` trains some layers with another loss.
        """
        return []

    def batch_of(self, sample: Sample, features: Nest, targets: Nest) -> Batch:
        """Makes the `Batch` that `loss` takes, for an `update` of your own.

        Args:
            sample: A `Sample` of N rows.
            features: The features of those rows, computed under your `tf.GradientTape`.
            targets: The result of `targets`.

        Returns:
            A `Batch`.
        """
        return Batch(
            features, sample.step, sample.action, targets, sample.weight, sample.mean, features
        )

    def replay_buffer(self) -> Replay:
        """Returns the agent's `atk.algorithms.Replay`, which stores steps and draws samples."""
        return Replay(self._own_loop, lambda: self._buffer, self._add_alone, self._sample_alone)

    def train_on_batch(self, sample: Sample) -> Logs:
        """Makes one update from a sample of the replay buffer.

        It also updates the priorities, and moves the target weights when that is due. Unlike `fit`,
        it does not wait for the buffer to hold `warmup_steps` steps.

        Args:
            sample: The result of `agent.replay_buffer().sample()`. You may change its values, but
                not its shapes.

        Returns:
            A dict with "loss" and the algorithm's other logs, as Python floats.

        Raises:
            ValueError: If a shape has changed, or if a reward, discount or weight is not finite.
        """
        self._follow_frozen_layers()
        like = self._own_loop.cached("sample", self.replay_buffer().sample)
        sample = conformed("sample", sample, like, "`replay_buffer().sample`")
        for name in ("reward", "discount", "weight"):
            if not np.isfinite(getattr(sample, name)).all():
                raise ValueError(
                    f"The sample's `{name}` must be finite. Nothing was learnt from it."
                )
        self.reset_metrics()
        return self._own_loop.logs(self._own_loop.compiled(self._train_alone)(sample).numpy())

    def learn(self, rollout: Rollout, seed: Seed) -> tuple[Tensor, Tensor]:
        def update(done: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
            sample = self._sample(derive(seed, 2 * done))
            return done + 1, sums + self._train_on(sample, derive(seed, 2 * done + 1))

        start = self._store(rollout, seed)
        if tf.executing_eagerly() and not self.log_vector.is_named:
            with keras.StatelessScope():  # No trace names the logs for the epochs of a warm-up.
                self.log_vector.pack(self.update(self._sample(seed), seed).logs)
        # The buffer's size decides, and not the step count, so that an emptied one warms up again.
        is_warm = self._replay.size() >= self.settings.warmup_steps
        count = tf.where(is_warm, self._updates_owed(math.prod(rollout.transitions.valid.shape)), 0)
        return tf.while_loop(lambda done, _: done < count, update, start)

    def _make_state(self) -> None:
        settings, self.policy.records_memory = self.settings, True
        if not hasattr(self, "target"):
            self.target = TargetWeights(self.target_layers())
        self.updates = self.add_weight((), "zeros", "int64", trainable=False, name="updates")
        self.reward_offset = RewardOffset(name="reward_offset")
        self.reward_unit = RewardUnit(lambda: settings.normalize_rewards, name="reward_unit")
        self.policy.value_scale = lambda: (self.reward_unit.unit(), self._offset_return())
        self._buffer, self._hindsight = None, Hindsight() if settings.hindsight else None
        if self._hindsight:
            require_goals(self.spec)
        self.first_checksums = " ".join(self._checksums())

    def _loss_and_errors(self, batch: Batch) -> tuple[Logs, Tensor]:
        """Calls `loss`. Returns its terms as scalars, and the rows of "td_error" apart."""
        logs = self._averaged(terms := self.loss(batch), batch)
        errors = (
            tf.zeros_like(batch.weight) if logs.pop("td_error", None) is None else terms["td_error"]
        )
        if self.settings.prioritized and not ("td_error" in terms and errors.shape.rank):
            raise ValueError(
                f'With `prioritized`, `{type(self).__name__}.loss` must also return "td_error", '
                "with a value for each row."
            )
        return logs, tf.broadcast_to(errors, batch.weight.shape)

    def _train_on(self, sample: Sample, seed: Seed) -> Tensor:
        self.updates.assign_add(1)
        logs, errors = self._as_update(self._step)(sample, seed)
        self._replay.update_priorities(sample, errors)
        run_if(
            self._is_due(self.settings.target_update_period),
            lambda: self.target.follow(self.coefficients["target_update_rate"]),
        )
        return self.log_vector.pack(logs)

    def _step(self, sample: Sample, seed: Seed) -> tuple[Logs, Tensor]:
        def differentiate(part: Sample, replica: Tensor | None, seed: Seed) -> Nest:
            found = self.update(part, seed if replica is None else derive(seed, replica))
            groups = self._anchored(found.gradients, lambda: self._sequences(part))
            return (groups, found.logs), tf.reshape(found.errors, (-1, part.slots.shape[0]))

        (groups, logs), errors = self._on_replicas(differentiate, sample, seed)
        self._apply(groups)
        return logs, tf.reshape(errors, [-1])

    def _train_alone(self, sample: Sample) -> Tensor:
        seed = derive(derive(iteration_seed(self, SAMPLE), 1), self.updates)
        return self._while_learning(self._train_on, sample, seed)

    def _is_due(self, period: int) -> Tensor | bool:
        """Whether the present update is the last of a period."""
        return period == 1 or self.updates.value % period == 0

    def _updates_owed(self, new_steps: int) -> Tensor:
        """Counts from the start of training, so that fractions of an update add up."""
        steps = tf.cast(self.env_steps.value + tf.constant([0, new_steps], tf.int64), tf.float64)
        before, after = tf.unstack(tf.floor(steps * self.settings.updates_per_step))
        return tf.cast(after - before, tf.int32)

    def _sequences(self, sample: Sample) -> tuple[TimeStep, Nest, Nest, Tensor]:
        """Returns the `[L, B]` steps, the memory before them, their actions and their weights."""
        length = sample.weight.shape[0] // sample.slots.shape[0]
        steps = map_nest(lambda x: x[:length], sample.steps)
        steps = steps._replace(first=tf.zeros_like(steps.first))
        return steps, self._burn_in(sample), split_axes(sample.action, length), sample.weight

    def _unroll(self, steps: TimeStep, state: Nest, **options: Any) -> tuple[Nest, Nest]:
        return self.policy.unroll(
            steps._replace(first=tf.zeros_like(steps.first)), state, **options
        )

    def _burn_in(self, sample: Sample) -> Nest:
        """Brings the stored memory up to date with the weights (Kapturowski et al. 2019)."""
        if not sample.burn_in:
            return sample.state
        _, states = self._unroll(sample.burn_in, sample.state, real=sample.burn_in_real)
        return map_nest(lambda x: tf.stop_gradient(x[-sample.slots.shape[0] :]), states)
