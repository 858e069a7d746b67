"""Giving each episode a strategy vector z, and a pseudo-reward for following it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from agents_tk.core.randomness import derive, integers
from agents_tk.core.rules import Rule
from agents_tk.core.types import Nest, Seed, Tensor
from agents_tk.envs.tensor_env import TensorEnv, per_row, standing_for
from agents_tk.envs.wrappers import Wrapper

STRATEGY = "strategy"


class WithStrategy(Wrapper):
    """Draws a z for each episode, and pays for each step that brings the play nearer to it.

    The observation becomes a Dict with the key "strategy". One that is no Dict goes under
    "observation". The pseudo-reward is learnt from, and is no part of any logged return.

    Args:
        env: A compiled env.
        strategies: `[K, Z]` vectors to draw from. A row of zeros is no strategy, and pays nothing.
        statistics: A function from a batch of the env's observations to `[B, Z]`: the play so far.
        weight: The pseudo-reward is this times the fall in the L1 distance from that to z.
    """

    def __init__(
        self,
        env: TensorEnv,
        strategies: Any,
        statistics: Callable[[Nest], Tensor],
        weight: float = 1.0,
    ) -> None:
        super().__init__(env)
        self.strategies, self.statistics = np.array(strategies, np.float32), statistics
        if self.strategies.ndim != 2 or not (
            self.strategies.size and np.isfinite(self.strategies).all()
        ):
            raise ValueError(
                f"`strategies` must be finite rows. Received: shape {self.strategies.shape}"
            )
        self.weight = Rule(float).check("weight", weight)
        own = spaces.Box(-np.inf, np.inf, self.strategies.shape[1:])
        space = env.observation_space
        self.observation_space = spaces.Dict(
            _joined(space.spaces if isinstance(space, spaces.Dict) else space, own)
        )

    def reset(self, batch_size: int, seed: Seed) -> tuple[Nest, Nest]:
        inner, observation = self.env.reset(batch_size, derive(seed, 0))
        strategy = tf.gather(
            self.strategies, integers((batch_size,), derive(seed, 1), len(self.strategies))
        )
        return (inner, (strategy, self._distance(observation, strategy))), _joined(
            observation, strategy
        )

    def step(
        self, state: Nest, action: Nest, seed: Seed
    ) -> tuple[Nest, Nest, Tensor, Tensor, Tensor]:
        inner, observation, reward, terminated, truncated = self.env.step(state[0], action, seed)
        strategy, before = state[1]
        after = self._distance(observation, strategy)
        reward = standing_for(per_row(reward, tf.float32) + self.weight * (before - after), reward)
        return (
            (inner, (strategy, after)),
            _joined(observation, strategy),
            reward,
            terminated,
            truncated,
        )

    def _distance(self, observation: Nest, strategy: Tensor) -> Tensor:
        found = tf.cast(self.statistics(observation), tf.float32)
        if found.shape[1:] != strategy.shape[1:]:
            raise ValueError(
                f"`statistics` must return the shape {strategy.shape}. Received: {found.shape}"
            )
        return tf.where(
            tf.reduce_any(strategy != 0, 1), tf.reduce_sum(tf.abs(found - strategy), 1), 0.0
        )


def _joined(observation: Any, strategy: Any) -> dict[str, Any]:
    named = observation if isinstance(observation, dict) else {"observation": observation}
    return {**named, STRATEGY: strategy}
