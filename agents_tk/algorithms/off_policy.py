"""What agents share that learn from a replay buffer, with target networks."""

import abc
import gc
import math
import zlib
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from agents_tk.algorithms.agent import Agent
from agents_tk.algorithms.compiling import Gradients
from agents_tk.algorithms.hindsight import Hindsight, as_if_reached
from agents_tk.algorithms.learning import Batch
from agents_tk.algorithms.replay import Replay, with_gaps_marked
from agents_tk.buffers.replay import ReplayBuffer, Sample
from agents_tk.collectors.base import example_transition
from agents_tk.collectors.totals import Totals
from agents_tk.core.randomness import derive
from agents_tk.core.tensors import map_nest, merge_axes, run_if, split_axes
from agents_tk.core.types import Logs, Nest, Rollout, Seed, Tensor, TimeStep
from agents_tk.envs.goals import GoalRules, require_goals
from agents_tk.envs.source import EnvSource
from agents_tk.networks.images import find_layout
from agents_tk.networks.reward_scaling import RewardOffset, RewardUnit
from agents_tk.networks.target import TargetWeights
from agents_tk.networks.user_layers import penalties
from agents_tk.policies.base import state_at
from agents_tk.settings.replay import OffPolicySettings
from agents_tk.training.learner import SAMPLE, iteration_seed
from agents_tk.training.own_loop import conformed
from agents_tk.training.saving import InsideWarmUp

STEPS_PER_ROLLOUT = 64
UPDATES_PER_EXECUTION = 256
SMALLEST_HOST_IMAGE = 4096
_ASKS_THE_ENV = "XLA cannot call the env's `compute_reward`, which `hindsight` does."


class Update(NamedTuple):
    """What a sample has shown."""

    gradients: Gradients
    logs: Logs
    errors: Tensor  # Of each row, for its priority.
    batch: Batch


class OffPolicy(Agent):
    """Keeps steps in a replay buffer, and learns from samples of it.

    An algorithm is a subclass with `make_policy`, `targets` and `loss`.

    Attributes:
        target: `TargetWeights` of the `target_layers`.
        reward_unit: Its `unit()` is the reward that counts as 1 in a sample.
        updates: A variable that counts the updates so far.
    """

    Settings = OffPolicySettings
    settings: OffPolicySettings
    replays = tolerates_lag = learns_from_logs = True
    target: TargetWeights
    _buffer: ReplayBuffer | None

    @abc.abstractmethod
    def targets(self, sample: Sample, seed: Seed) -> Nest:
        """Returns any nest of `[N]` values for the loss. No gradient flows through them."""

    @abc.abstractmethod
    def loss(self, batch: Batch) -> Logs:
        """Returns the "loss" to minimise and anything else to log, each as rows or as a scalar.

        The rows of "td_error" are not logged, and set the priorities.
        """

    def features(self, sample: Sample, training: bool = False) -> Nest:
        """Returns the policy's features of the sample's `[N]` rows."""
        features, _ = self._unroll(sample.steps, self._burn_in(sample), training=training)
        return map_nest(lambda x: x[: sample.weight.shape[0]], features)

    def next_features(self, sample: Sample) -> Nest:
        """Returns the features of the steps that the targets bootstrap from."""
        state = ()
        if self.settings.recurrent:
            _, states = self._unroll(sample.steps, self._burn_in(sample))
            state = map_nest(lambda x: tf.gather(x, sample.last_row), states)
        elif sample.last_step:
            state = self.policy.frames_after(sample.last_step, sample.last_step.memory)
        return self.policy.features(sample.next_step, state)[0]

    def update(self, sample: Sample, seed: Seed) -> Update:
        """Finds one step of the optimizer, and changes nothing. Override it for a second loss."""
        targets, apart = self.targets(sample, seed), self.trained_apart()
        with tf.GradientTape() as tape:
            batch = self.batch_of(sample, self.features(sample, training=True), targets)
            logs, errors = self._loss_and_errors(batch)
            logs["loss"] += penalties(self, besides=apart)
        groups = self.gradients(tape, logs["loss"], self.variables_besides(*apart))
        return Update(groups, logs, errors, batch)

    def target_layers(self) -> list[keras.Layer]:
        """Returns the layers that have target weights, which by default are the policy's."""
        return [layer for layer in self.policy.layers if layer is not self.policy.normalizer]

    def trained_apart(self) -> list[keras.Layer]:
        """Returns the layers that `loss` does not train, since `update` has another for them."""
        return []

    def batch_of(self, sample: Sample, features: Nest, targets: Nest) -> Batch:
        """Returns a sample as `loss` takes it."""
        return Batch(
            features, sample.step, sample.action, targets, sample.weight, sample.mean, features
        )

    def replay_buffer(self) -> Replay:
        """Returns the replay buffer, which has `size`, `add` and `sample`."""
        return Replay(self._own_loop, lambda: self._buffer, self._add_alone, self._sample_alone)

    def train_on_batch(self, sample: Sample) -> Logs:
        """Makes one update from what `replay_buffer().sample()` has returned. Returns the logs."""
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

    def buffer(self, num_envs: int | None = None) -> ReplayBuffer | None:
        """Returns what holds the steps, if that exists. It is regrouped for another `num_envs`."""
        if num_envs and (self._buffer is None or self._buffer.num_envs != num_envs):
            if self._buffer is not None:
                # An empty buffer must be gone before the new one can have its memory.
                self._buffer = self._buffer.regrouped(num_envs) if self._buffer.size() else None
                self._forget_program()
                self.train_state.position = []
                gc.collect()
            if self._buffer is None:
                example = map_nest(lambda x: x[0], example_transition(self.policy, 1))
                self._buffer = ReplayBuffer(example, num_envs, self.settings, self._host_images())
        return self._buffer

    def require_playable(self, source: EnvSource) -> None:
        if self._hindsight:
            self._hindsight.rules = GoalRules(source)

    def prepare(self, num_envs: int, length: int | None = None) -> int:
        settings = self.settings
        length = length or settings.rollout_length or max(1, STEPS_PER_ROLLOUT // num_envs)
        self._require_capacity(length, num_envs)
        if settings.batch_size % self.replicas.count:
            raise ValueError(
                f"`batch_size` is {settings.batch_size}. Make it a multiple of the "
                f"{self.replicas.count} replicas."
            )
        if self.jit_compile and self._host_images():
            raise ValueError(
                "XLA cannot reach the images that replay keeps in host memory. Compile without "
                '`jit_compile=True`, or make the agent with `pixel_storage="device"`.'
            )
        if self.jit_compile and self._hindsight:
            raise ValueError(f"{_ASKS_THE_ENV} Compile without `jit_compile=True`.")
        self.buffer(num_envs)
        self._prepare_anchor()
        if not self.updates.numpy():
            # The user may have loaded weights into a network since the agent was made.
            self.target.follow(1.0)
        return length

    def confirm_memory(self) -> None:
        self._replay.check_capacity()

    def env_steps_per_execution(self) -> int:
        steps = math.ceil(UPDATES_PER_EXECUTION / self.settings.updates_per_step)
        return min(steps, super().env_steps_per_execution())

    def restart_note(self) -> str | None:
        if self._replay.size() > 0:
            return None
        return (
            f"Replay has restarted empty, and warms up for {self.settings.warmup_steps} steps. A "
            "file of an agent or of its weights does not hold replay. To keep it, use `Checkpoint`."
        )

    def warm_up_note(self, updates: int, last_start: int) -> str | None:
        if updates or self._replay.size() >= (steps := self.settings.warmup_steps):
            return None
        return (
            f"This `fit` was all warm-up, and has made no update: learning begins once replay "
            f"holds `warmup_steps`, {steps:,}. Train for more steps, or lower that."
        )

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

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"first_checksums": self.first_checksums}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        agent = super().from_config(config)
        # An earlier release's file has none, and its seed gives the same first weights again.
        agent.first_checksums = config.get("first_checksums", agent.first_checksums)
        return agent

    def require_update(self) -> None:
        if self.updates.numpy() or not (steps := int(self.env_steps.numpy())):
            return
        # Cloning, distilling and loading weights all teach a policy without an update.
        if set(self._checksums()) <= set(self.first_checksums.split()):
            raise InsideWarmUp(
                f"{type(self).__name__} is still inside its warm-up: it has made no update in "
                f"{steps:,} steps, with `warmup_steps` at {self.settings.warmup_steps:,}. Its "
                "policy is untrained, so it is not exported. Train for more steps, or lower "
                "`warmup_steps`."
            )

    def _checksums(self) -> list[str]:
        weights = self.policy.trainable_weights
        return [f"{zlib.crc32(weight.numpy().tobytes()):08x}" for weight in weights]

    @property
    def _replay(self) -> ReplayBuffer:
        assert self._buffer is not None
        return self._buffer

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
        self.first_checksums: str = " ".join(self._checksums())

    def _has_reward_offset(self) -> bool:
        """Under another goal an episode may end, though no real one has."""
        return super()._has_reward_offset() and not self._hindsight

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

    def _require_capacity(self, length: int, num_envs: int) -> None:
        if length * num_envs > (capacity := self.settings.replay_capacity):
            raise ValueError(
                f"`replay_capacity` is {capacity}, but {num_envs} env(s) with a "
                f"`rollout_length` of {length} give {length * num_envs} steps at once. Raise it."
            )

    def _store(self, rollout: Rollout, seed: Seed) -> tuple[Tensor, Tensor]:
        """Is `learn` without the updates."""
        data = rollout.transitions
        self._require_capacity(*data.valid.shape)
        # Each row keeps the memory that it was taken with, so no window has to clear any.
        memory = state_at(data.step, data.extras)
        self._replay.add(data._replace(step=data.step._replace(memory=()), extras=memory))
        observation, weights = merge_axes((data.step.observation, tf.cast(data.valid, tf.float32)))
        # Without the second, a goal that the env never changes would be ignored.
        views = [observation, as_if_reached(observation)] if self._hindsight else [observation]
        for view in views:
            self.policy.normalizer.update(view, weights / len(views))
        self.reward_unit.update(data, self.reward_offset.value)
        return tf.constant(0), self.log_vector.zeros()

    def _sample(self, seed: Seed) -> Sample:
        settings, unit = self.coefficients, self.reward_unit
        sample = self._replay.sample(seed, settings["discount"], unit)
        if not self._hindsight:
            return sample
        self._hindsight.require_rules()
        return self._hindsight.relabelled(sample, self._replay, seed, settings, unit)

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

    def _run_own_iteration(self, rollout: Rollout, totals: Totals) -> tuple[Tensor, Tensor]:
        return self.run_iteration(with_gaps_marked(rollout, self._replay), totals)

    def _add_alone(self, rollout: Rollout, totals: Totals) -> tuple[Tensor, Tensor]:
        return self.run_iteration(with_gaps_marked(rollout, self._replay), totals, self._store)

    def _sample_alone(self, earlier: Tensor) -> Sample:
        return self._sample(derive(derive(iteration_seed(self, SAMPLE), 0), earlier))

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

    def _host_images(self) -> dict[int, int | None]:
        storage = self.settings.pixel_storage
        smallest = {"auto": SMALLEST_HOST_IMAGE, "host": 0, "device": math.inf}[storage]
        return {
            place: layout.frame_axis
            for place, leaf in enumerate(tf.nest.flatten(self.spec.observation))
            if (layout := find_layout(leaf, self.settings.image_layout))
            and math.prod(leaf.shape) * self.settings.frame_stack >= smallest
        }

    def _why_not_xla_loops(self) -> str | None:
        if self._host_images():
            return "XLA cannot reach the images that replay keeps in host memory."
        return _ASKS_THE_ENV if self._hindsight else super()._why_not_xla_loops()
