"""A game against opponents whose weights are variables, so that changing them needs no trace."""

import keras
import numpy as np
import tensorflow as tf

from agents_tk.collectors.base import PolicyOwner
from agents_tk.collectors.selfplay.pool import Snapshot
from agents_tk.core.randomness import derive
from agents_tk.core.tensors import map_nest
from agents_tk.core.types import Nest, Seed, Tensor, TimeStep
from agents_tk.envs.game import Game
from agents_tk.envs.versus import Versus
from agents_tk.networks.stored import completed

SLOTS = 4


class Arena(Versus):
    """The envs are shared out among a few slots. Each runs the learner's layers with its weights.

    Attributes:
        seated: The opponent in each slot.
    """

    def __init__(self, game: Game | str, agent: PolicyOwner, slots: int = SLOTS) -> None:
        super().__init__(game, agent)
        weights = agent.policy.get_weights()
        self._slots = [[tf.Variable(x, False) for x in weights] for _ in range(slots)]
        self._tally = tf.Variable(tf.zeros((slots, 3)), False)
        self.seated = [Snapshot("", weights)] * slots

    def seat(self, slot: int, opponent: Snapshot) -> None:
        """Changes an opponent. Games in progress go on against the new one."""
        if opponent is not self.seated[slot]:
            self.seated[slot] = opponent
            weights = completed(self._opponent, opponent.weights)
            for variable, value in zip(self._slots[slot], weights, strict=True):
                variable.assign(value)

    def take_results(self) -> np.ndarray:
        """Returns the learner's wins, draws and losses in each slot since the last call."""
        results = self._tally.numpy().copy()
        self._tally.assign(0 * results)
        return results

    def reset(self, batch_size: int, seed: Seed) -> tuple[Nest, Nest]:
        state, observation = super().reset(batch_size, seed)
        return (*state, tf.zeros(batch_size)), observation

    def step(
        self, state: Nest, action: Nest, seed: Seed
    ) -> tuple[Nest, Nest, Tensor, Tensor, Tensor]:
        inner, observation, reward, terminated, truncated = super().step(state[:-1], action, seed)
        total = state[-1] + reward
        results = (
            tf.stack([total > 0, total == 0, total < 0], 1) & (terminated | truncated)[:, None]
        )
        counts = [tf.cast(results[rows], tf.float32) for rows in self._rows(reward.shape[0])]
        self._tally.assign_add(tf.stack([tf.reduce_sum(x, 0) for x in counts]))
        return (*inner, total), observation, reward, terminated, truncated

    def _choose(self, step: TimeStep, memory: Nest, seed: Seed) -> tuple[Tensor, Nest]:
        answers, policy = [], self._opponent
        for slot, rows in enumerate(self._rows(step.first.shape[0])):
            if rows.stop > rows.start:
                own, state = map_nest(lambda x, rows=rows: x[rows], (step, memory))
                values = [variable.value() for variable in self._slots[slot]]
                with keras.StatelessScope(list(zip(policy.weights, values, strict=True))):
                    chosen = policy(
                        own, state, policy.noise(rows.stop - rows.start, derive(seed, slot))
                    )
                answers.append((policy.to_env(chosen.action), chosen.state))
        return map_nest(lambda *parts: tf.concat(parts, 0), *answers)

    def _rows(self, count: int) -> list[slice]:
        ends = [-(-count * index // len(self._slots)) for index in range(len(self._slots) + 1)]
        return list(map(slice, ends, ends[1:]))
