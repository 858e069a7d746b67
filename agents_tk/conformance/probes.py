"""One small env, in which each usual mistake in a target leads to another wrong choice."""

from typing import NamedTuple

import gymnasium
import numpy as np
import tensorflow as tf

from agents_tk.core.randomness import derive, integers, uniform
from agents_tk.core.types import Nest, Seed, Tensor
from agents_tk.envs.tensor_env import TensorEnv

DISCOUNT = 0.5
# Two states that pay this whatever is done, and end. So the first is worth 0.5 a step before.
PRIZE, NOTHING = 0, 1


class Outcome(NamedTuple):
    """What a choice leads to."""

    reward: float
    successor: int = NOTHING
    terminated: bool = True
    truncated: bool = False


class Probe(NamedTuple):
    """A state with two choices, and what to look at if an agent prefers the worse."""

    better: Outcome
    worse: Outcome
    advice: str


PROBES = {
    "reward": Probe(
        Outcome(1.0),
        Outcome(0.0),
        "It does not learn to take a reward of 1 over none. Check the sign of the loss.",
    ),
    "delayed reward": Probe(
        Outcome(0.0, PRIZE, terminated=False),
        Outcome(0.2),
        "It takes 0.2 now over 1 a step later. Check that targets reach the next step.",
    ),
    "discount": Probe(
        Outcome(0.75),
        Outcome(0.0, PRIZE, terminated=False),
        f"It takes 1 a step later over 0.75 now, though the discount is {DISCOUNT}.",
    ),
    "time limit": Probe(
        Outcome(0.0, PRIZE, terminated=False, truncated=True),
        Outcome(0.2),
        "It takes a time limit for an end. Where `truncated`, bootstrap from `next_step`.",
    ),
    "termination": Probe(
        Outcome(0.2),
        Outcome(0.0, PRIZE),
        "It expects rewards after an end. Where `terminated`, do not bootstrap.",
    ),
}
_OUTCOMES = [
    [Outcome(1.0)] * 2,
    [Outcome(0.0)] * 2,
    *([x.worse, x.better] for x in PROBES.values()),
]
_STATES = len(_OUTCOMES)


class ProbeEnv(TensorEnv):
    """Each probe comes twice, with its choices swapped, so that no fixed action passes it.

    A continuous action sets the chance of each choice, which gives a critic a slope to follow.
    """

    def __init__(self, is_continuous: bool) -> None:
        self._is_continuous = is_continuous
        self.observation_space = gymnasium.spaces.Box(0, 1, (2 * _STATES,))
        self.action_space = (
            gymnasium.spaces.Box(-1, 1, (1,)) if is_continuous else gymnasium.spaces.Discrete(2)
        )

    def reset(self, batch_size: int, seed: Seed) -> tuple[Nest, Nest]:
        state = integers((batch_size,), seed, 2 * _STATES)
        return state, tf.one_hot(state, 2 * _STATES)

    def step(
        self, state: Nest, action: Nest, seed: Seed
    ) -> tuple[Nest, Nest, Tensor, Tensor, Tensor]:
        is_better = uniform(state.shape, derive(seed, 0)) < self._chance_of_better(state, action)
        row = state // 2 * 2 + tf.cast(is_better, tf.int32)
        columns = zip(*(outcome for pair in _OUTCOMES for outcome in pair), strict=True)
        reward, successor, terminated, truncated = (tf.gather(list(x), row) for x in columns)
        state = 2 * successor + state % 2
        return state, tf.one_hot(state, 2 * _STATES), reward, terminated, truncated

    def observations(self) -> np.ndarray:
        """Returns all that there are."""
        return np.eye(2 * _STATES, dtype=np.float32)

    def failed(self, actions: np.ndarray) -> list[str]:
        """Names the probes in which an action for one of `observations` is not clearly right."""
        chances = self._chance_of_better(tf.range(2 * _STATES), actions).numpy().reshape(-1, 2)
        return [name for name, x in zip(PROBES, chances[2:], strict=True) if not x.min() > 0.65]

    def _chance_of_better(self, state: Tensor, action: Tensor) -> Tensor:
        chance = (action[:, 0] + 1) / 2 if self._is_continuous else tf.cast(action, tf.float32)
        return tf.where(state % 2 == 0, chance, 1 - chance)
