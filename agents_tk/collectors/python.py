"""Collecting from envs that run in Python."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.collectors.base import DIVERGED, Carry
from agents_tk.envs.batch import EnvBatch
from agents_tk.policies.base import Policy
from agents_tk.tensors import derive, map_nest
from agents_tk.types import Nest, PolicyStep, Rollout, Seed, Tensor, TimeStep, Transition
from exporters.specs import pack


class ActingStep:
    """A policy's step for one batch size, as a function of flat tensors with little overhead.

    Calling a `tf.function` costs several times what a small network does, mostly to bind nested
    arguments. So this calls the traced function directly, and converts only what it reads.
    """

    def __init__(self, policy: Policy, num_envs: int, compile_: Callable[[Any], Any]) -> None:
        example = policy.example_step(num_envs)
        self._reads_first = bool(policy.spec.state)
        self._action_spec = policy.spec.action
        structure = (
            example.observation,
            example.action_mask,
            example.first if self._reads_first else (),
        )
        carried = (policy.initial_state(num_envs), tf.zeros((2,), tf.int32))

        def act(*tensors: Tensor) -> list[Tensor]:
            shown, (state, seed) = tf.nest.pack_sequence_as((structure, carried), list(tensors))
            chosen = policy.call(TimeStep(*shown), state, derive(seed, 0))
            self.recorded = chosen.action, chosen.extras
            results = policy.to_env(chosen.action), self.recorded, chosen.state, derive(seed, 1)
            return tf.nest.flatten(results)

        self._action_count = len(tf.nest.flatten(self._action_spec))
        self._carried_count = len(tf.nest.flatten(carried))
        self._call = compile_(act)
        if hasattr(self._call, "get_concrete_function"):
            traced = self._call.get_concrete_function(*tf.nest.flatten((structure, carried)))
            captures = traced.captured_inputs
            self._call = lambda *tensors: traced.inference_fn.call_flat(*tensors, *captures)

    def __call__(
        self, step: TimeStep, carried: list[Tensor]
    ) -> tuple[Nest, list[np.ndarray], list[Tensor]]:
        """Returns the env's action, the leaves to record, and the flat state and seed."""
        shown = (step.observation, step.action_mask, step.first if self._reads_first else ())
        outputs = self._call(*map(tf.constant, tf.nest.flatten(shown)), *carried)
        arrays = [tensor.numpy() for tensor in outputs[: -self._carried_count]]
        actions = arrays[: self._action_count]
        if any(action.dtype.kind == "f" and not np.isfinite(action).all() for action in actions):
            raise FloatingPointError(DIVERGED)
        recorded = arrays[self._action_count :]
        return pack(self._action_spec, actions), recorded, list(outputs[-self._carried_count :])


class PythonCollector:
    """A Python loop around the compiled acting step.

    The envs run on the calling thread, so that debuggers, Ctrl-C and OpenGL contexts work.
    """

    traceable = False

    def __init__(self, envs: EnvBatch, policy: Policy, act: ActingStep) -> None:
        self._envs = envs
        self._policy = policy
        self._act = act
        self.num_envs = envs.num_envs

    def start(self, seed: Seed) -> Carry:
        # Room is left for each env's index, which is added to the seed.
        step = self._envs.reset(int(seed[0]) % 2**30)
        return Carry((), step, self._policy.initial_state(self.num_envs))

    def collect(self, carry: Carry, length: int, seed: Seed) -> tuple[Carry, Rollout]:
        step, carried = carry.step, [*tf.nest.flatten(carry.policy_state), seed]
        rows = []
        for _ in range(length):
            action, recorded, carried = self._act(step, carried)
            outcome = self._envs.step(action)
            rows.append(tf.nest.flatten((step, outcome[:-1], tuple(recorded))))
            step = outcome.following_step

        structure = (step, outcome._replace(following_step=()), self._act.recorded)
        columns = [np.stack(column) for column in zip(*rows, strict=True)]
        steps, outcomes, (actions, extras) = tf.nest.pack_sequence_as(structure, columns)
        transitions = Transition.of(steps, PolicyStep(actions, (), extras), outcomes)
        state = tf.nest.pack_sequence_as(carry.policy_state, carried[:-1])
        rollout = Rollout(map_nest(tf.constant, transitions), carry.policy_state)
        return Carry((), step, state), rollout
