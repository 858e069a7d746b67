"""Drawing slots in proportion to their weights, in logarithmic time."""

import tensorflow as tf

from agents_tk.core.types import Tensor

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
