"""Policy distillation (Rusu et al. 2016), on the states that the student itself reaches."""

import os
from collections.abc import Collection
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

import exporters
from agents_tk.algorithms import compiling
from agents_tk.algorithms.agent import Agent
from agents_tk.algorithms.on_policy import Batch, OnPolicyAgent
from agents_tk.core.randomness import derive, make_seed
from agents_tk.core.rules import suggestion
from agents_tk.core.tensors import map_nest, merge_axes, select, split_axes, weighted_mean
from agents_tk.core.types import Logs, Nest, Rollout, Tensor
from agents_tk.imitation import lessons
from agents_tk.imitation.memories import TaughtContinuity
from agents_tk.imitation.teachers import ExportedTeacher, Lesson, make_teacher, require_values
from agents_tk.networks.inspection import obstacle_to_xla
from agents_tk.policies.anchor import LEAST_LOG_STD, Anchor, distribution_of
from agents_tk.settings.distiller import OWN_SETTINGS, DistillerSettings
from exporters.formats.wrapper_stack import WrapperStack

# A student may take its teachers' unit for values, which then weighs as this many steps would.
STEPS_OF_A_BORROWED_UNIT = 10_000
# The stream of random numbers that exported teachers draw from.
_TEACHERS = 7


class Distiller(OnPolicyAgent):
    """Trains a student's policy in place. Its `fit` is an agent's, and the student plays the env.

    Args:
        student: Any agent, of any size.
        teachers: An agent, a loaded policy or an export's path, or a list of those.
        specialists: Whether env number `i` has only teacher number `i % len(teachers)`, as suits
            `envs.mix`. If not, each step has them all, and their losses are averaged.
        **settings: `temperature=1.0` divides the teachers' logits, and multiplies their variances.
            `hard_share=0.0` is the share of the loss that is on their greedy actions.
            `value_coefficient=None` also teaches their values. PPO's `learning_rate`,
            `max_gradient_norm`, `rollout_length`, `update_epochs`, `minibatches` and
            `sequence_length` apply too.
    """

    settings_class = DistillerSettings
    settings: DistillerSettings

    def __init__(
        self, student: Any, teachers: Any, *, specialists: bool = False, **settings: Any
    ) -> None:
        lessons.require_agent("student", student)
        for name in settings.keys() - set(OWN_SETTINGS):
            hint = suggestion(name, OWN_SETTINGS)
            raise TypeError(f"Unknown argument `{name}`.{hint} The settings are: {OWN_SETTINGS}")
        inherited = {name: getattr(student.settings, name) for name in ("recurrent", "activation")}
        super().__init__(student.spec, student.seed, settings | inherited, {})
        if wants_values := self.settings.value_coefficient is not None:
            require_values("student", student)
        sources = _sources(teachers, student)
        made = [make_teacher(*pair, student.policy, wants_values) for pair in sources.items()]
        self.continuity = TaughtContinuity(made)
        # In closures, or Keras would count their weights among these.
        self._student = lambda: student
        self._teachers = lambda: made
        self._sources = lambda: sources
        self._specialists, self.plays_both_sides = bool(specialists), student.plays_both_sides
        self.policy, self.env_name = student.policy, student.env_name
        self.reward_scaler = getattr(student, "reward_scaler", None)
        self.log_names = ("loss", "soft_loss", "hard_loss", *lessons.agreement_names(self.policy))
        self.log_names += ("value_loss",) * wants_values
        self._finish()

    def prepare(self, num_envs: int) -> int:
        if self._specialists and num_envs < len(self._teachers()):
            raise ValueError(
                f"`num_envs` is {num_envs}, and each of {len(self._teachers())} specialists needs "
                "an env. Raise it."
            )
        for teacher in self._teachers():
            teacher.prepare(num_envs)
        scaler = self.reward_scaler
        if self.settings.value_coefficient and scaler and not scaler.mean_square.numpy():
            # A student that has met no reward has no unit for values, and takes its teachers'.
            units = [float(teacher.value_unit()) for teacher in self._sources().values()]
            scaler.mean_square.assign(np.mean(np.square(units)))
            scaler.count.assign(STEPS_OF_A_BORROWED_UNIT)
        self.policy.anchor = Anchor()  # Before any checkpoint, so that those hold it.
        return super().prepare(num_envs)

    def enter(self, wrappers: WrapperStack) -> None:
        for name, teacher in self._sources().items():
            if shared := wrappers.affine_among(getattr(teacher, "folded_wrappers", ())):
                raise ValueError(
                    f"`{name}` applies {', '.join(shared)} itself, and so does this env. Distil on "
                    "the env without that, or give the teacher as an agent."
                )
            if isinstance(teacher, Agent):
                names = [x.name for x in teacher.policy.wrappers.wrappers if x.inner]
                if wrappers.affine_among(names) != names:
                    raise ValueError(
                        f"`{name}` was trained under {', '.join(names)}, which this env lacks. "
                        "Distil on an env with the same wrappers, or give the teacher's export."
                    )
        super().enter(wrappers)
        # A new student starts from the statistics that its teachers were trained under.
        for teacher in self._sources().values():
            if isinstance(teacher, Agent):
                self.policy.wrappers = self.policy.wrappers.carrying(teacher.policy.wrappers)

    def fit(self, env: Any, steps: int, **options: Any) -> Any:
        """Takes the arguments of any agent's `fit`, but for `workers`."""
        if options.get("workers"):
            raise ValueError("Distillation runs in one process, so leave `workers` out.")
        history = super().fit(env, steps, **options)
        self._student().env_name = self.env_name
        return history

    def follow_settings(self, changed: Collection[str] = ()) -> None:
        self._follow_learning_rate(changed)
        # The student explores as it would after this many steps of its own.
        steps = self.env_steps.value + (student := self._student()).env_steps.value
        self.policy.follow_schedule(steps, student.coefficients)

    def targets(self, rollout: Rollout, features: Nest, states: Nest, primed: Tensor) -> Nest:
        data = rollout.transitions
        actions, (length, count) = self.policy.to_env(merge_axes(data.action)), data.valid.shape
        seed = derive(make_seed(self.seed, _TEACHERS), self.iterations)
        taught = [
            split_axes(teacher.teach(data.step, actions, derive(seed, index)), length)
            for index, teacher in enumerate(self._teachers())
        ]
        if not self._specialists:
            return taught
        own, owners = taught[0], tf.range(count)[None] % len(taught)
        for index, lesson in enumerate(taught[1:], 1):
            own = select(owners == index, lesson, own)
        return [own]

    def loss_terms(self, sequences: Batch) -> Logs:
        batch, features = merge_axes(sequences), self._features(sequences, training=True)
        each = [self._rows(features, batch, lesson) for lesson in batch.targets]
        logs = map_nest(lambda *x: weighted_mean(tf.add_n(x) / len(x), batch.weight), *each)
        hard = self.coefficients["hard_share"]
        logs["loss"] = (1 - hard) * logs["soft_loss"] + hard * logs["hard_loss"]
        if weight := self.settings.value_coefficient:
            logs["loss"] += weight * logs["value_loss"]
        return logs

    def get_config(self) -> NoReturn:
        raise NotImplementedError(
            "A Distiller cannot be saved with its teachers. Save the student, or use "
            "`save_weights` or a `Checkpoint`."
        )

    def list_parameters(self) -> dict[str, dict[str, Any]]:
        return {name: x for name, x in super().list_parameters().items() if name in OWN_SETTINGS}

    def _export(self, base: str | os.PathLike[str], notes: Logs, *more: Any) -> str:
        return self._student()._export(base, notes | {"env": self.env_name}, *more)

    def _rows(self, features: Nest, batch: Batch, lesson: Lesson) -> Logs:
        layout, mask = self.policy.action_layout, batch.step.action_mask
        temperature = self.coefficients["temperature"]
        # The floor keeps a small temperature from pushing a masked logit to infinity.
        logits = tf.maximum(lesson.outputs, -1e20) / temperature
        outputs = tf.where(layout.is_mean, layout.within_bounds(lesson.outputs), logits)
        log_std = tf.maximum(lesson.log_std + 0.5 * tf.math.log(temperature), LEAST_LOG_STD)
        found = distribution_of(self.policy, features, mask, lesson.action)
        rows = {
            "soft_loss": layout.distribution(outputs, log_std, mask).divergence(found),
            "hard_loss": -found.log_prob(lesson.action),
            **lessons.agreement(found, lesson.action),
        }
        if self.settings.value_coefficient:
            student = self._student()
            error = student.raw_values(features, batch.step.observation) - lesson.value
            rows["value_loss"] = tf.square(error / student.value_unit())
        return rows

    def _obstacle_to_xla(self) -> str | None:
        if any(isinstance(teacher, ExportedTeacher) for teacher in self._teachers()):
            return "An exported teacher runs in Python."
        layers = [self, *(source.policy for source in self._sources().values())]
        return next(filter(None, map(obstacle_to_xla, layers)), None)

    def _obstacle_to_xla_loops(self) -> str | None:
        policies = [x.policy for x in self._sources().values() if hasattr(x, "policy")]
        return next(filter(None, map(compiling.obstacle_to_loops, [self, *policies])), None)


def _sources(teachers: Any, student: Any) -> dict[str, Any]:
    given = list(teachers) if isinstance(teachers, list | tuple) else [teachers]
    if not given or any(teacher is student for teacher in given):
        raise ValueError("`teachers` must have at least one, and the student cannot be among them.")
    return {
        f"teachers[{index}]": exporters.load_policy(x) if isinstance(x, str | os.PathLike) else x
        for index, x in enumerate(given)
    }
