"""What each snapshot makes against each other, and the mixture that is hardest to beat."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from agents_tk.algorithms.agent import Agent
from agents_tk.collectors.selfplay.arena import Arena
from agents_tk.collectors.selfplay.pool import Snapshot
from agents_tk.core.figures import drawing
from agents_tk.core.randomness import derive
from agents_tk.core.tensors import own_function, repeat_while
from agents_tk.core.types import Nest, Seed, Tensor
from agents_tk.envs.batches.auto_reset import AutoReset
from agents_tk.networks.stored import completed
from agents_tk.training.evaluation import DEFAULT_STEP_CAP

_SOLVER_ROUNDS = 2000


class Referee:
    """Plays one snapshot against another, from both seats, in one compiled program."""

    def __init__(self, game: Any, agent: Agent, games: int) -> None:
        self._arena, self._policy = Arena(game, agent, slots=1), agent.policy
        self._envs = AutoReset(self._arena, agent.spec, games)
        self._play = own_function(self._mean_return, agent.jit_compile)

    def payoff(self, one: Snapshot, other: Snapshot, seed: Seed) -> float:
        """Returns the first's mean return."""
        self._arena.seat(0, other)
        return float(self._play(completed(self._policy, one.weights), tf.constant(seed)))

    def _mean_return(self, weights: Sequence[Tensor], seed: Seed) -> Tensor:
        policy, envs = self._policy, self._envs

        def play(progress: Nest) -> Nest:
            done, playing, total, state, step, memory = progress
            with keras.StatelessScope(list(zip(policy.weights, weights, strict=True))):
                chosen = policy(step, memory, policy.noise(envs.num_envs, derive(seed, 2 * done)))
            state, outcome = envs.step(
                state, policy.to_env(chosen.action), derive(seed, 2 * done + 1)
            )
            total += tf.where(playing, outcome.reward, 0.0)
            playing &= ~(outcome.terminated | outcome.truncated)
            return done + 1, playing, total, state, outcome.following_step, chosen.state

        zeros = tf.zeros(envs.num_envs)
        start = (
            tf.constant(1),
            zeros == 0,
            zeros,
            *envs.reset(derive(seed, 0)),
            policy.initial_state(envs.num_envs),
        )
        end = repeat_while(lambda x: tf.reduce_any(x[1]) & (x[0] < DEFAULT_STEP_CAP), play, start)
        return tf.reduce_mean(end[2])


def equilibrium(table: np.ndarray) -> np.ndarray:
    """Solves a symmetric zero-sum game, by regret matching+ (Tammelin 2014)."""
    regrets, mixes = np.zeros((2, len(table))), np.full((2, len(table)), 1 / len(table))
    average = np.zeros(len(table))
    for number in range(1, _SOLVER_ROUNDS + 1):
        for side in range(2):
            gains = table @ mixes[1 - side]
            regrets[side] = np.maximum(regrets[side] + gains - mixes[side] @ gains, 0)
            if (total := regrets[side].sum()) > 0:
                mixes[side] = regrets[side] / total
        average += number * mixes.sum(0)
    return average / average.sum()


def plot(names: Sequence[str], table: np.ndarray, path: Path) -> None:
    """Draws the table as a map, with its rows' returns in red and blue."""
    side, reach = 4 + 0.12 * len(names), np.abs(table).max() or 1
    with drawing(path, side + 1, side) as figure:
        axes = figure.add_subplot(xlabel="opponent")
        image = axes.imshow(table, cmap="RdBu", vmin=-reach, vmax=reach)
        axes.set_xticks(range(len(names)), names, rotation=90, fontsize=7)
        axes.set_yticks(range(len(names)), names, fontsize=7)
        figure.colorbar(image, label="mean return", shrink=0.7)
