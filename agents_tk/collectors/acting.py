"""A policy's acting step on NumPy values, cheap enough to call once an env step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.core.types import Nest, Seed, Tensor, TimeStep
from agents_tk.policies.base import Policy
from exporters.formats.specs import pack
from exporters.runtime.internals import direct_call
from exporters.runtime.session_function import SessionFunction

DIVERGED = (
    "Training has diverged: the policy's actions or its loss are no longer finite. "
    "Lower the learning rate, and go back to a checkpoint."
)
_FlatFunction = Callable[[Any], list[Any]]


class ActingStep:
    """One step for one batch size, as a function of flat arrays.

    Attributes:
        recorded: The structure of `(action, extras)`.
    """

    def __init__(
        self, policy: Policy, num_envs: int, length: int, run_eagerly: bool, jit_compile: bool
    ) -> None:
        self._action_spec = policy.spec.action
        self._action_count = len(tf.nest.flatten(self._action_spec))
        self._run_eagerly, self._jit_compile = run_eagerly, jit_compile
        self._sessions: list[SessionFunction] = []
        state, seed = policy.initial_exploring_state(num_envs), tf.constant([0, 0])
        self._state_count = len(tf.nest.flatten(state))
        example = policy.example_step(num_envs), state, policy.noise(num_envs, seed)

        def draw(tensors: list[Tensor]) -> list[Tensor]:
            return [policy.rollout_noise(length, num_envs, tensors[0])]

        def act(tensors: list[Tensor]) -> list[Tensor]:
            chosen = policy.explore(*tf.nest.pack_sequence_as(example, tensors))
            self.recorded = chosen.action, chosen.extras
            return tf.nest.flatten((policy.to_env(chosen.action), chosen.state, self.recorded))

        self._draw = self._on_arrays(draw, [seed])
        self._act = self._on_arrays(act, tf.nest.flatten(example))

    def begin_rollout(self, seed: Seed) -> np.ndarray:
        """Takes up the policy's present weights, and returns the noise for each step."""
        for session in self._sessions:
            session.refresh()
        return self._draw([np.asarray(seed)])[0]

    def __call__(
        self, step: TimeStep, state: list[np.ndarray], noise: np.ndarray
    ) -> tuple[Nest, list[np.ndarray], list[np.ndarray]]:
        """Returns the env's action, the flat state, and the flat values to record."""
        outputs = self._act([*tf.nest.flatten(step), *state, noise])
        actions, rest = outputs[: self._action_count], outputs[self._action_count :]
        if any(action.dtype.kind == "f" and not np.isfinite(action).all() for action in actions):
            raise FloatingPointError(DIVERGED)
        return (
            pack(self._action_spec, actions),
            rest[: self._state_count],
            rest[self._state_count :],
        )

    def _on_arrays(self, function: _FlatFunction, example: list[Tensor]) -> _FlatFunction:
        def trace(jit_compile: bool) -> Any:
            traced = tf.function(function, jit_compile=jit_compile, autograph=False)
            return traced.get_concrete_function(example)

        call = function
        if not self._run_eagerly:
            if SessionFunction.can_run(graph := trace(jit_compile=False)):
                session = SessionFunction(graph)
                self._sessions += [session] if graph.variables else []
                return session
            call = direct_call(trace(jit_compile=True) if self._jit_compile else graph)
        return lambda arrays: [x.numpy() for x in call([tf.constant(array) for array in arrays])]
