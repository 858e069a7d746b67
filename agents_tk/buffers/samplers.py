"""Which slots to replay, and how much each should count."""

import tensorflow as tf

from agents_tk.buffers.sum_tree import SumTree
from agents_tk.core.randomness import integers, uniform
from agents_tk.core.types import Seed, Tensor

# Keeps a step with no error from never being replayed.
LEAST_ERROR = 1e-6
_SLOTS_AT_ONCE = 2**16


class UniformSampler:
    """Every stored step alike."""

    def variables(self) -> list[tf.Variable]:
        """Returns all its state."""
        return []

    def add(self, slots: Tensor, valid: Tensor) -> None:
        """Takes note of newly written slots."""

    def draw(self, count: int, size: Tensor, seed: Seed) -> tuple[Tensor, Tensor]:
        """Returns `count` of the first `size` slots, and their importance weights."""
        return integers((count,), seed, size), tf.ones((count,))

    def update(self, slots: Tensor, errors: Tensor, valid: Tensor) -> None:
        """Takes note of the errors that drawn slots turned out to have."""

    def rearranged(self, slots: int, order: Tensor, valid: Tensor) -> "UniformSampler":
        """Returns a sampler of `slots` slots, the first of which are as those at `order` were."""
        return self


class PrioritizedSampler(UniformSampler):
    """Proportional prioritisation (Schaul et al. 2016). A new step gets the highest priority yet.

    Importance weights are divided by the largest in their batch.
    """

    def __init__(self, slots: int, priority_exponent: float, importance_exponent: float) -> None:
        self._tree = SumTree(slots)
        self._highest = tf.Variable(1.0, False)
        self._priority_exponent = priority_exponent
        self._importance_exponent = importance_exponent

    def variables(self) -> list[tf.Variable]:
        return [self._highest, *self._tree.variables()]

    def add(self, slots: Tensor, valid: Tensor) -> None:
        self._tree.set(slots, tf.where(valid, self._highest, 0.0))

    def draw(self, count: int, size: Tensor, seed: Seed) -> tuple[Tensor, Tensor]:
        # One draw from each of `count` equal shares of the total.
        offsets = uniform((count,), seed)
        slots, priorities = self._tree.find((tf.range(count, dtype=tf.float32) + offsets) / count)
        ratios = tf.math.divide_no_nan(tf.reduce_min(priorities), priorities)
        return slots, ratios**self._importance_exponent

    def update(self, slots: Tensor, errors: Tensor, valid: Tensor) -> None:
        priorities = (errors + LEAST_ERROR) ** self._priority_exponent
        # A diverged update must not spoil the buffer for the checkpoint that training goes back to.
        priorities = tf.where(tf.math.is_finite(priorities), priorities, self._highest)
        self._tree.set(slots, tf.where(valid, priorities, 0.0))
        self._highest.assign(tf.maximum(self._highest, tf.reduce_max(priorities)))

    def rearranged(self, slots: int, order: Tensor, valid: Tensor) -> "PrioritizedSampler":
        sampler = PrioritizedSampler(slots, self._priority_exponent, self._importance_exponent)
        sampler._highest.assign(self._highest)
        priorities = tf.where(valid, self._tree.get(order), 0.0)
        for start in range(0, len(order), _SLOTS_AT_ONCE):
            part = priorities[start : start + _SLOTS_AT_ONCE]
            sampler._tree.set(start + tf.range(len(part)), part)
        return sampler
