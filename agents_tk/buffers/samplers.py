"""Which slots to replay, and how much each should count."""

import tensorflow as tf

from agents_tk.core.randomness import integers, uniform
from agents_tk.core.types import Seed, Tensor

# Keeps a step with no error from never being replayed.
LEAST_ERROR = 1e-6
_SLOTS_AT_ONCE = 2**16


# A wide tree has few levels, and each level costs a kernel or two whatever its width.
BRANCHES = 16


class SumTree:
    """Each level holds the sums of the groups of `BRANCHES` in the level below."""

    def __init__(self, slots: int) -> None:
        self._levels: list[tf.Variable] = []
        while slots > 1 or not self._levels:
            slots = -(-slots // BRANCHES)
            self._levels.append(tf.Variable(tf.zeros((slots, BRANCHES)), False))

    def variables(self) -> list[tf.Variable]:
        """Returns all its state."""
        return list(self._levels)

    def set(self, slots: Tensor, weights: Tensor) -> None:
        """Sets `[N]` weights. Sums are taken anew and not adjusted, so that they never drift."""
        for level in self._levels:
            level.scatter_nd_update(tf.stack([slots // BRANCHES, slots % BRANCHES], 1), weights)
            slots //= BRANCHES
            weights = tf.reduce_sum(tf.gather(level, slots), axis=1)

    def get(self, slots: Tensor) -> Tensor:
        """Returns `[N]` weights."""
        return tf.gather(tf.reshape(self._levels[0], [-1]), slots)

    def find(self, fractions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the slots that lie at `[N]` fractions of the total weight, and their weights."""
        slots = tf.zeros_like(fractions, tf.int32)
        mass = fractions * tf.reduce_sum(self._levels[-1])
        branches = tf.range(BRANCHES)
        for level in reversed(self._levels):
            weights = tf.gather(level, slots)
            starts = tf.cumsum(weights, axis=1, exclusive=True)
            # The last branch that starts early enough and has weight, so rounding finds no hole.
            reached = (starts <= mass[:, None]) & (weights > 0)
            branch = tf.reduce_max(tf.where(reached, branches, 0), axis=1)
            taken = tf.one_hot(branch, BRANCHES)
            mass -= tf.reduce_sum(taken * starts, axis=1)
            slots = slots * BRANCHES + branch
        return slots, tf.reduce_sum(taken * weights, axis=1)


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
