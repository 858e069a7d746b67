"""Hindsight replay (Andrychowicz et al. 2017): a step is replayed with a goal that it led to."""

import numpy as np
import tensorflow as tf

from agents_tk.buffers.replay import ReplayBuffer, Sample
from agents_tk.core.coefficients import Coefficients
from agents_tk.core.randomness import derive, uniform
from agents_tk.core.tensors import select, split_axes
from agents_tk.core.types import Nest, Seed, Tensor, TimeStep
from agents_tk.envs.goals import ACHIEVED, DESIRED, GoalRules
from agents_tk.networks.reward_scaling import RewardUnit

RELABELLED_SHARE = 0.8
FURTHEST_GOAL = 256  # In steps. Finding an episode's end takes a look at each of them.


class Hindsight:
    """Relabels samples, by the `rules` of the env that the agent last played."""

    def __init__(self) -> None:
        self.rules: GoalRules | None = None

    def require_rules(self) -> None:
        """Raises if no env has been played since the agent was made or loaded."""
        if self.rules is None:
            raise ValueError(
                "With `hindsight`, rewards come from the env. First call `collect` or `fit` on it."
            )

    def relabelled(
        self,
        sample: Sample,
        buffer: ReplayBuffer,
        seed: Seed,
        settings: Coefficients,
        scale: RewardUnit,
    ) -> Sample:
        """Gives most rows the goal that their own step, or a later one of its episode, achieved.

        Those rows look one step ahead, since the actions after it were not taken for that goal.
        """
        coins, places = tf.unstack(uniform((2, sample.slots.shape[0]), derive(seed, 1)))
        row = buffer.transitions(sample.slots)
        later = buffer.transitions(buffer.later_slots(sample.slots, places, FURTHEST_GOAL))
        achieved, old = (row.next_step.observation[key] for key in (ACHIEVED, DESIRED))
        new = tf.cast(later.next_step.observation[ACHIEVED], old.dtype)
        answers = tf.numpy_function(self._ask, [achieved, old, new], [tf.float32, tf.bool])
        rewards, ends = (tf.reshape(x, (2, *sample.slots.shape)) for x in answers)
        if (size := settings["reward_clip"]) is not None:
            rewards = tf.clip_by_value(rewards, -size, size)
        # What has nothing to do with the goal stays, such as the cost of a crash, and its ending.
        reward = row.reward - rewards[0] + rewards[1]
        terminated = (row.terminated & ~ends[0]) | ends[1]
        given = sample.step, sample.next_step, sample.reward, sample.discount
        other = (
            _aimed_at(row.step, new),
            _aimed_at(row.next_step, new),
            scale(reward),
            tf.where(terminated, 0.0, settings["discount"]),
        )
        step, next_step, reward, discount = select(coins < RELABELLED_SHARE, other, given)
        return sample._replace(
            steps=split_axes(step, 1), next_step=next_step, reward=reward, discount=discount
        )

    def _ask(self, achieved: np.ndarray, old: np.ndarray, new: np.ndarray) -> tuple[Nest, Nest]:
        assert self.rules
        return self.rules(np.concatenate([achieved, achieved]), np.concatenate([old, new]))


def as_if_reached(observation: Nest) -> Nest:
    """Returns the observation with its achieved goal as the desired one."""
    return {**observation, DESIRED: tf.cast(observation[ACHIEVED], observation[DESIRED].dtype)}


def _aimed_at(step: TimeStep, goal: Tensor) -> TimeStep:
    return step._replace(observation={**step.observation, DESIRED: goal})
