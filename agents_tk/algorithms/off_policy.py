"""What agents share that learn from a replay buffer, with target networks."""

import abc
import gc
import math
import zlib
from typing import Any, NamedTuple, Self

import tensorflow as tf

from agents_tk.algorithms import anchoring, gradients
from agents_tk.algorithms.agent import Agent
from agents_tk.algorithms.gradients import Gradients
from agents_tk.buffers.replay import ReplayBuffer, Sample
from agents_tk.checkpoints.saving import InsideWarmUp
from agents_tk.core.randomness import derive
from agents_tk.core.tensors import map_nest, merge_axes, run_if, split_axes
from agents_tk.core.types import Logs, Nest, Rollout, Seed, Tensor, TimeStep
from agents_tk.networks.images import find_layout
from agents_tk.networks.reward_scaling import RewardOffset, RewardUnit
from agents_tk.networks.target import TargetWeights
from agents_tk.policies.base import state_at
from agents_tk.settings.replay import ReplaySettings

STEPS_PER_ROLLOUT = 64
UPDATES_PER_EXECUTION = 256
SMALLEST_HOST_IMAGE = 4096


class Update(NamedTuple):
    """What a sample has shown."""

    gradients: Gradients
    logs: Logs
    errors: Tensor  # Of each row.


class OffPolicyAgent(Agent):
    """An algorithm is a subclass with a `target` and an `update`.

    Attributes:
        updates: A variable that counts the updates so far.
    """

    settings: ReplaySettings
    tolerates_lag = True
    target: TargetWeights
    _replay: ReplayBuffer | None

    @abc.abstractmethod
    def update(self, sample: Sample, seed: Seed) -> Update:
        """Finds one step of the optimizer, and changes nothing."""

    def apply(self, groups: Gradients) -> None:
        """Takes that step."""
        gradients.apply(self, groups)

    def prepare(self, num_envs: int) -> int:
        settings = self.settings
        length = settings.rollout_length or max(1, STEPS_PER_ROLLOUT // num_envs)
        if length * num_envs > settings.replay_capacity:
            raise ValueError(
                f"`replay_capacity` is {settings.replay_capacity}, but {num_envs} env(s) with a "
                f"`rollout_length` of {length} give {length * num_envs} steps at once. Raise it."
            )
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
        self.replay_buffer(num_envs)
        anchoring.prepare(self)
        if not self.updates.numpy():
            # The user may have loaded weights into a network since the agent was made.
            self.target.follow(1.0)
        return length

    def replay_buffer(self, num_envs: int | None = None) -> ReplayBuffer | None:
        if num_envs and (self._replay is None or self._replay.num_envs != num_envs):
            if self._replay is not None:
                # An empty buffer must be gone before the new one can have its room.
                self._replay = self._replay.regrouped(num_envs) if self._replay.size() else None
                self.continuity.forget_program(self)
                self.continuity.keep(None)
                gc.collect()
            if self._replay is None:
                example = map_nest(lambda x: x[0], self.policy.example_transition(1))
                self._replay = ReplayBuffer(example, num_envs, self.settings, self._host_images())
        return self._replay

    def confirm_room(self) -> None:
        assert self._replay is not None
        self._replay.check_capacity()

    def env_steps_per_execution(self) -> int:
        steps = math.ceil(UPDATES_PER_EXECUTION / self.settings.updates_per_step)
        return min(steps, super().env_steps_per_execution())

    def restart_notes(self) -> list[str]:
        if self._replay is None or self._replay.size() > 0:
            return []
        return [
            f"Replay has restarted empty, and warms up for {self.settings.warmup_steps} steps. A "
            "file of an agent or of its weights does not hold replay. To keep it, use `Checkpoint`."
        ]

    def learn(self, rollout: Rollout, seed: Seed) -> tuple[Tensor, Logs]:
        data, settings, replay = rollout.transitions, self.settings, self._replay
        assert replay is not None
        # Each row keeps the memory that it was taken with, so no window has to clear any.
        memory = state_at(data.step, data.extras)
        replay.add(data._replace(step=data.step._replace(memory=()), extras=memory))
        self.policy.normalizer.update(
            *merge_axes((data.step.observation, tf.cast(data.valid, tf.float32)))
        )
        self.reward_unit.update(data, self.reward_offset.value)

        def update(done: Tensor, sums: Logs) -> tuple[Tensor, Logs]:
            discount = self.coefficients["discount"]
            sample = replay.sample(derive(seed, 2 * done), discount, self.reward_unit)
            self.updates.assign_add(1)
            logs, errors = self._as_update(self._step)(sample, derive(seed, 2 * done + 1))
            replay.update_priorities(sample, errors)
            run_if(
                self._is_due(settings.target_update_period),
                lambda: self.target.follow(self.coefficients["target_update_rate"]),
            )
            return done + 1, map_nest(tf.add, sums, logs)

        # The buffer's size decides, and not the step count, so that an emptied one warms up again.
        is_warm = replay.size() >= settings.warmup_steps
        count = tf.where(is_warm, self._updates_owed(math.prod(data.valid.shape)), 0)
        start = tf.constant(0), dict.fromkeys(self.log_names, tf.constant(0.0))
        return tf.while_loop(lambda done, _: done < count, update, start)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"first_checksums": self._first_checksums}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        agent = super().from_config(config)
        # An earlier release's file has none, and its seed gives the same first weights again.
        agent._first_checksums = config.get("first_checksums", agent._first_checksums)
        return agent

    def _require_update(self) -> None:
        if self.updates.numpy() or not (steps := int(self.env_steps.numpy())):
            return
        # Cloning, distilling and loading weights all teach a policy without an update.
        if set(self._checksums()) <= set(self._first_checksums.split()):
            raise InsideWarmUp(
                f"{type(self).__name__} is still inside its warm-up: it has made no update in "
                f"{steps:,} steps, with `warmup_steps` at {self.settings.warmup_steps:,}. Its "
                "policy is untrained, so it is not exported. Train for more steps, or lower "
                "`warmup_steps`."
            )

    def _checksums(self) -> list[str]:
        weights = self.policy.trainable_weights
        return [f"{zlib.crc32(weight.numpy().tobytes()):08x}" for weight in weights]

    def _step(self, sample: Sample, seed: Seed) -> tuple[Logs, Tensor]:
        def differentiate(part: Sample, replica: Tensor | None, seed: Seed) -> Nest:
            found = self.update(part, seed if replica is None else derive(seed, replica))
            groups = anchoring.with_pull(self, found.gradients, lambda: self._sequences(part))
            return (groups, found.logs), tf.reshape(found.errors, (-1, part.slots.shape[0]))

        (groups, logs), errors = self._on_replicas(differentiate, sample, seed)
        self.apply(groups)
        return logs, tf.reshape(errors, [-1])

    def _finish(self) -> None:
        self.updates = self.add_weight((), "zeros", "int64", trainable=False, name="updates")
        settings = self.settings
        self.reward_offset = RewardOffset(name="reward_offset")
        self.reward_unit = RewardUnit(lambda: settings.normalize_rewards, name="reward_unit")
        self._replay = None
        self._first_checksums: str = " ".join(self._checksums())
        super()._finish()

    def _is_due(self, period: int) -> Tensor | bool:
        """Whether the present update is the last of a period."""
        return period == 1 or self.updates.value % period == 0

    def _updates_owed(self, new_steps: int) -> Tensor:
        """Counts from the start of training, so that fractions of an update add up."""
        steps = tf.cast(self.env_steps.value + tf.constant([0, new_steps], tf.int64), tf.float64)
        before, after = tf.unstack(tf.floor(steps * self.settings.updates_per_step))
        return tf.cast(after - before, tf.int32)

    def _features(self, sample: Sample, training: bool) -> Nest:
        """Returns the features of the sample's `[L * B]` rows."""
        features, _ = self._unroll(sample.steps, self._burn_in(sample), training=training)
        return map_nest(lambda x: x[: sample.weight.shape[0]], features)

    def _sequences(self, sample: Sample) -> tuple[TimeStep, Nest, Nest, Tensor]:
        """Returns the `[L, B]` steps, the memory before them, their actions and their weights."""
        length = sample.weight.shape[0] // sample.slots.shape[0]
        steps = map_nest(lambda x: x[:length], sample.steps)
        steps = steps._replace(first=tf.zeros_like(steps.first))
        return steps, self._burn_in(sample), split_axes(sample.action, length), sample.weight

    def _next_features(self, sample: Sample) -> Nest:
        """Returns the features of the steps that the targets bootstrap from."""
        state = ()
        if self.settings.recurrent:
            _, states = self._unroll(sample.steps, self._burn_in(sample))
            state = map_nest(lambda x: tf.gather(x, sample.last_row), states)
        return self.policy.features(sample.next_step, state)[0]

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
            and math.prod(leaf.shape) >= smallest
        }

    def _obstacle_to_xla_loops(self) -> str | None:
        if self._host_images():
            return "XLA cannot reach the images that replay keeps in host memory."
        return super()._obstacle_to_xla_loops()
