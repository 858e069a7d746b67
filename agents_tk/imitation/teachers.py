"""Asking a live agent or an exported policy what it would do in a student's rollout."""

import abc
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from agents_tk.algorithms.agent import Agent
from agents_tk.algorithms.preferences import action_parameters
from agents_tk.core.specs import EnvSpec, without_keys
from agents_tk.core.tensors import map_nest, merge_axes, split_axes
from agents_tk.core.types import Nest, Seed, Tensor, TimeStep
from agents_tk.maths.distributions import MASKED_LOGIT
from agents_tk.policies.actions import ActionLayout
from agents_tk.policies.actor_critic import keys_to_hide
from agents_tk.policies.base import Policy, zeros
from exporters.formats.specs import pack
from exporters.runtime.acting import drawing_from

# For each step, from a teacher that shows only its actions.
DRAWS = 32


class TeacherOutput(NamedTuple):
    """A teacher's answers to `[N]` steps, in the terms of `ActionLayout`."""

    action: Nest  # Its greedy one.
    outputs: Tensor
    log_std: Tensor  # `[N, continuous_size]`.
    value: Tensor  # In the env's units. 0 unless values are wanted.


class Teacher(abc.ABC):
    """Keeps a memory for each env from one rollout to the next."""

    def __init__(self, name: str, source: Any, spec: EnvSpec) -> None:
        try:
            self._hidden = keys_to_hide(source.spec, spec, exact=isinstance(self, LiveTeacher))
        except ValueError as error:
            raise ValueError(f"`{name}` cannot act where the student does. {error}") from None
        self._source, self._spec, self._layout = source, spec, ActionLayout(spec)
        self._state_spec = getattr(source, "policy", source).spec.state
        self._num_envs, self._memory = 0, ()

    def prepare(self, num_envs: int) -> None:
        """Makes the memories."""
        if num_envs != self._num_envs:
            self._num_envs, start = num_envs, zeros(self._state_spec, num_envs)
            self._memory = map_nest(lambda x: tf.Variable(x, False), start)

    def memory(self) -> list[np.ndarray]:
        """Returns the arrays of its memory, each with a row for each env."""
        return [leaf.numpy() for leaf in tf.nest.flatten(self._memory)]

    def recall(self, memory: list[np.ndarray]) -> bool:
        """Undoes `memory`. Returns whether the arrays fit."""
        leaves = tf.nest.flatten(self._state_spec)
        if [(x.shape[1:], x.dtype) for x in memory] != [(x.shape, x.dtype) for x in leaves]:
            return False
        for index, array in enumerate(memory):
            self.prepare(len(array))
            tf.nest.flatten(self._memory)[index].assign(array)
        return True

    def teach(self, steps: TimeStep, actions: Nest, seed: Seed) -> TeacherOutput:
        """Answers `[T, B]` steps, in which the env got these `[T * B]` actions."""
        steps = steps._replace(observation=without_keys(steps.observation, self._hidden))
        output, state = self._answer(steps, actions, map_nest(tf.identity, self._memory), seed)
        map_nest(lambda kept, new: kept.assign(new), self._memory, state)
        return output

    @abc.abstractmethod
    def _answer(
        self, steps: TimeStep, actions: Nest, state: Nest, seed: Seed
    ) -> tuple[TeacherOutput, Nest]: ...


class LiveTeacher(Teacher):
    """Runs inside the training program, and gives its exact distribution."""

    wants_values = False

    def _answer(
        self, steps: TimeStep, actions: Nest, state: Nest, seed: Seed
    ) -> tuple[TeacherOutput, Nest]:
        policy: Policy = self._source.policy
        (length, count), rows = steps.first.shape, merge_axes(steps)
        taken = split_axes(policy.from_env(actions), length)
        features, states = policy.unroll(steps, state, actions=taken)
        action = self._layout.from_env(
            policy.to_env(policy.choose(features, rows.action_mask, None)[0])
        )
        outputs, log_std = action_parameters(policy, features, rows.action_mask, action)
        zero_log_std = tf.zeros((length * count, self._layout.continuous_size))
        value = tf.zeros(length * count)
        if self.wants_values:
            value = self._source.raw_values(features, rows.observation)
        output = TeacherOutput(
            action, outputs, zero_log_std if log_std is None else zero_log_std + log_std, value
        )
        return output, map_nest(lambda x: x[-count:], states)


class ExportedTeacher(Teacher):
    """Runs in Python. Its distribution is estimated from its draws, since it shows no more."""

    def remembers_its_draws(self, step: TimeStep) -> bool:
        """Whether its memory after some steps depends on what it draws there, as Dreamer's does."""
        if not tf.nest.flatten(self._state_spec):
            return False
        step = step._replace(observation=without_keys(step.observation, self._hidden))
        step = map_nest(np.asarray, step)
        after = (tf.nest.flatten(self._act(step, None, greedy)[1]) for greedy in (True, False))
        return not all(np.allclose(x, y, 1e-3, 1e-4) for x, y in zip(*after, strict=True))

    def _answer(
        self, steps: TimeStep, actions: Nest, state: Nest, seed: Seed
    ) -> tuple[TeacherOutput, Nest]:
        layout, rows = self._layout, int(np.prod(steps.first.shape))
        given = steps, state, seed
        like = zeros(self._spec.action, rows * (1 + DRAWS)), state

        def ask(*arrays: np.ndarray) -> list[np.ndarray]:
            steps, state, seed = pack(given, arrays)
            with drawing_from(seed.view(np.uint32).tolist()):
                pairs = zip(*map(tf.nest.flatten, (self._ask(steps, state), like)), strict=True)
            return [np.asarray(x, y.dtype.as_numpy_dtype) for x, y in pairs]

        leaves = tf.nest.flatten(like)
        found = tf.numpy_function(ask, tf.nest.flatten(given), [x.dtype for x in leaves])
        answers, state = pack(
            like, map(tf.ensure_shape, tf.nest.flatten(found), (x.shape for x in leaves))
        )
        answers = layout.from_env(answers)
        encoded = tf.reshape(layout.encode(answers, np.inf), (rows, 1 + DRAWS, layout.size))
        best, drawn = encoded[:, 0], encoded[:, 1:]
        shares = tf.reduce_mean(drawn, 1)
        logits = tf.where(shares > 0, tf.math.log(shares), MASKED_LOGIT)
        variances = tf.reduce_mean(tf.square(drawn - best[:, None]), 1)
        variances = tf.gather(variances, np.flatnonzero(layout.is_mean), axis=1)
        action = map_nest(lambda x: x[:: 1 + DRAWS], answers)
        outputs = tf.where(layout.is_mean, best, logits)
        return TeacherOutput(action, outputs, 0.5 * tf.math.log(variances), tf.zeros(rows)), state

    def _ask(self, steps: TimeStep, state: Nest) -> tuple[Nest, Nest]:
        """Returns the greedy action for each row and then its draws, and the last memory."""
        if not tf.nest.flatten(state):
            steps = map_nest(lambda x: x.reshape(1, -1, *x.shape[2:]), steps)
        answers = []
        for index in range(len(steps.first)):
            step = map_nest(lambda x, index=index: x[index], steps)
            state = map_nest(np.array, state)
            for leaf in tf.nest.flatten(state):
                leaf[step.first] = 0
            steps_again, states_again = map_nest(lambda x: x.repeat(DRAWS, 0), (step, state))
            drawn, _ = self._act(steps_again, states_again, greedy=False)
            best, state = self._act(step, state, greedy=True)
            answers.append(map_nest(_side_by_side, best, drawn))
        return map_nest(lambda *parts: np.concatenate(parts), *answers), state

    def _act(self, step: TimeStep, state: Nest, greedy: bool) -> tuple[Nest, Nest]:
        mask = None
        if self._spec.action_mask:
            # A row that a vector env has spent on a reset may have no legal action.
            mask = step.action_mask | ~step.action_mask.any(axis=1, keepdims=True)
        return self._source.act(step.observation, state, mask, greedy)


def make_teacher(name: str, source: Any, student: Policy, wants_values: bool) -> Teacher:
    """Takes an agent, or anything that `evaluate` takes."""
    if not (hasattr(source, "spec") and hasattr(source, "act")):
        raise TypeError(
            f"`{name}` must be an agent, a loaded policy or an export's path. Received: {source!r}"
        )
    if wants_values:
        require_values(name, source)
    if isinstance(source, Agent):
        (teacher := LiveTeacher(name, source, student.env_spec)).wants_values = wants_values
        return teacher
    exported = ExportedTeacher(name, source, student.env_spec)
    if exported.remembers_its_draws(student.example_step(DRAWS)):
        raise ValueError(
            f"`{name}` remembers its own actions, as a Dreamer's export does, and cannot be told "
            "the student's. Give it as an agent: `keras.saving.load_model` opens a `.keras` file, "
            "such as a run's `agent.keras`."
        )
    return exported


def require_values(name: str, agent: Agent) -> None:
    """Raises unless the agent has a critic of states."""
    if not hasattr(agent, "raw_values"):
        raise ValueError(
            f"With `value_coefficient`, `{name}` must be a live PPO, IMPALA or AlphaZero agent. An "
            "export has no critic, and other agents value something else. Leave that out."
        )


def _side_by_side(best: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    both = [best[:, None], drawn.reshape(len(best), DRAWS, *best.shape[1:])]
    return np.concatenate(both, axis=1).reshape(-1, *best.shape[1:])
