"""A policy's acting step on NumPy values, cheap enough to call once an env step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.collectors.base import DIVERGED
from agents_tk.collectors.session import SessionFunction
from agents_tk.policies.base import Policy
from agents_tk.types import Nest, Tensor, TimeStep
from exporters.direct_call import direct_call
from exporters.specs import pack


class ActingStep:
    """One step for one batch size, as a function of flat arrays.

    Attributes:
        recorded: The structure of `(action, extras)`.
    """

    def __init__(self, policy: Policy, num_envs: int, run_eagerly: bool, jit_compile: bool) -> None:
        self._action_spec = policy.spec.action
        self._action_count = len(tf.nest.flatten(self._action_spec))
        state = policy.initial_exploring_state(num_envs)
        self._state_count = len(tf.nest.flatten(state))
        example = policy.example_step(num_envs), state, tf.constant([0, 0])

        def act(tensors: list[Tensor]) -> list[Tensor]:
            chosen = policy.explore(*tf.nest.pack_sequence_as(example, tensors))
            self.recorded = chosen.action, chosen.extras
            return tf.nest.flatten((policy.to_env(chosen.action), chosen.state, self.recorded))

        def trace(jit_compile: bool) -> Any:
            function = tf.function(act, jit_compile=jit_compile, autograph=False)
            return function.get_concrete_function(tf.nest.flatten(example))

        self._session: SessionFunction | None = None
        if run_eagerly:
            self._call = _on_arrays(act)
        elif SessionFunction.can_run(traced := trace(jit_compile=False)):
            self._call = self._session = SessionFunction(traced)
        else:
            self._call = _on_arrays(direct_call(trace(jit_compile=True) if jit_compile else traced))

    def refresh(self) -> None:
        """Takes up the policy's present weights."""
        if self._session:
            self._session.refresh()

    def __call__(
        self, step: TimeStep, state: list[np.ndarray], seed: np.ndarray
    ) -> tuple[Nest, list[np.ndarray], list[np.ndarray]]:
        """Returns the env's action, the flat state, and the flat values to record."""
        outputs = self._call([*tf.nest.flatten(step), *state, seed])
        actions, rest = outputs[: self._action_count], outputs[self._action_count :]
        if any(action.dtype.kind == "f" and not np.isfinite(action).all() for action in actions):
            raise FloatingPointError(DIVERGED)
        return (
            pack(self._action_spec, actions),
            rest[: self._state_count],
            rest[self._state_count :],
        )


def _on_arrays(
    function: Callable[[list[Tensor]], list[Tensor]],
) -> Callable[[list[Any]], list[Any]]:
    return lambda arrays: [x.numpy() for x in function([tf.constant(array) for array in arrays])]
