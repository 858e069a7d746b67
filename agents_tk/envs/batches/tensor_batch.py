"""A compiled env, stepped from Python."""

from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.core.randomness import derive, make_seed
from agents_tk.core.tensors import map_nest, own_function
from agents_tk.core.types import Nest, Outcome, Seed, TimeStep
from agents_tk.envs.batches.auto_reset import AutoReset
from agents_tk.envs.batches.batch import REWARD_SPEC, EnvBatch, stack
from agents_tk.envs.batches.masks import require_legal
from agents_tk.envs.trial import try_out


class TensorBatch(EnvBatch):
    """Lets any policy that acts on NumPy values play a compiled env."""

    def __init__(self, env: AutoReset, jit_compile: bool = False) -> None:
        super().__init__(env.spec, env.num_envs)
        try_out(env.env)
        self._env = env

        def advance(state: Nest, action: Nest, seed: Seed) -> tuple[Nest, Outcome, Seed]:
            return *env.step(state, action, derive(seed, 0)), derive(seed, 1)

        self._advance = own_function(advance, jit_compile)
        self._state: Nest = ()
        self._seed: Seed = None

    def _reset(self, seed: int) -> TimeStep:
        self._seed = tf.constant(make_seed(seed, 1))
        self._state, step = self._env.reset(tf.constant(make_seed(seed, 0)))
        self._mask = np.asarray(step.action_mask)
        return self._read(map_nest(np.asarray, step), np.zeros(self.num_envs, bool))

    def _step(self, action: Nest) -> Outcome:
        if self.spec.action_mask and isinstance(action, np.ndarray) and action.ndim == 1:
            require_legal(self._mask, action - self.spec.action.minimum, "The action")
        self._state, outcome, self._seed = self._advance(self._state, action, self._seed)
        outcome = map_nest(np.asarray, outcome)
        ended = outcome.terminated | outcome.truncated
        if self._env.info_keys:
            self.figures.add_columns(outcome.info, ended)
        self._mask = outcome.following_step.action_mask
        return outcome._replace(
            reward=stack(REWARD_SPEC, outcome.reward, "reward"),
            next_step=self._read(outcome.next_step, ended),
            following_step=self._read(outcome.following_step, np.zeros_like(ended)),
        )

    def _read(self, step: Any, ended: np.ndarray) -> TimeStep:
        columns = tf.nest.flatten(step.observation)
        return self._time_step(columns, step.action_mask, step.first, ended)
