"""A batch of search trees in arrays of a fixed size.

Simulation `n` adds node `n + 1` to every tree. Node `n` of tree `b` is row `n * B + b`, and the
edge for its action `a` is `row * A + a`. Values are those of the player who chooses at a node.
"""

from typing import NamedTuple

import tensorflow as tf

from agents_tk.core.tensors import map_nest
from agents_tk.core.types import Nest, Tensor

NONE = -1


class Nodes(NamedTuple):
    """What is known of each node from the moment that it is added."""

    state: Nest
    prior: Tensor  # `[rows, A]`, and negative for an illegal action.
    value: Tensor
    edge: Tensor  # The one that leads to it.
    reward: Tensor  # Of that edge, when it was last taken to this node.
    factor: Tensor  # Turns its value into its parent's: the discount, negated if the turn passes.
    sibling: Nest = ()  # With chance: the row of that edge's outcome before this one, or NONE.


class Tree(NamedTuple):
    """The nodes, and what changes with each simulation."""

    nodes: Nodes
    children: Tensor  # `[edges]`: the newest row, or NONE. An episode's end gets none.
    totals: Tensor  # `[edges, 2]`: the visits, and the sum of their values.
    low: Tensor  # `[B]`: the range of the values so far.
    high: Tensor

    @classmethod
    def plant(cls, roots: Nodes, simulations: int, low: Tensor, high: Tensor) -> "Tree":
        """Returns trees that have only their roots."""
        spare = simulations * tf.shape(roots.value)[0]
        nodes = map_nest(lambda x: tf.pad(x, [(0, spare), *[(0, 0)] * (len(x.shape) - 1)]), roots)
        edges = tf.size(nodes.prior)
        return cls(nodes, tf.fill([edges], NONE), tf.zeros((edges, 2)), low, high)

    def statistics(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the `[B, A]` visits, and the sums of values, of a node of each tree."""
        totals = tf.gather(tf.reshape(self.totals, (-1, self.nodes.prior.shape[1], 2)), rows)
        return totals[..., 0], totals[..., 1]

    def grow(self, rows: Tensor, new: Nodes, goes_on: Tensor) -> "Tree":
        """Adds a node to each tree, and backs its value up to the root."""
        nodes = map_nest(
            lambda old, x: tf.tensor_scatter_nd_update(old, rows[:, None], x), self.nodes, new
        )
        newest = tf.where(goes_on, rows, new.sibling if tf.is_tensor(new.sibling) else NONE)
        children = tf.tensor_scatter_nd_update(self.children, new.edge[:, None], newest)

        def climb(row: Tensor, value: Tensor, totals: Tensor, low: Tensor, high: Tensor) -> Nest:
            edge, reward, factor = (tf.gather(x, row) for x in nodes[3:6])
            is_below, value = edge != NONE, reward + factor * value
            gain = tf.where(is_below[:, None], tf.stack([tf.ones_like(value), value], axis=1), 0.0)
            totals = tf.tensor_scatter_nd_add(totals, tf.maximum(edge, 0)[:, None], gain)
            low = tf.where(is_below, tf.minimum(low, value), low)
            high = tf.where(is_below, tf.maximum(high, value), high)
            return tf.where(is_below, edge // nodes.prior.shape[1], row), value, totals, low, high

        start, trees = (rows, new.value, self.totals, self.low, self.high), tf.size(rows)
        ends = tf.while_loop(lambda row, *_: tf.reduce_any(row >= trees), climb, start)
        return Tree(nodes, children, *ends[2:])
