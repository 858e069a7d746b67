"""Actions with several outcomes: each visit draws one anew, and finds its node if it has one."""

from collections.abc import Callable

import tensorflow as tf

from agents_tk.core.tensors import ancestors, flatten_rows, map_nest
from agents_tk.core.types import Nest, Seed, Tensor
from agents_tk.search.tree import NONE, Tree

# No variable changes during a search, and a JAX env's program is pure.
_REPEATABLE = "ReadVariableOp", "ResourceGather", "XlaCallModule"


def has_chance(step: Callable[[Nest, Tensor, Seed], Nest], state: Nest) -> bool:
    """Whether a step's result may differ for the same state and action, as its trace shows."""
    specs = map_nest(tf.TensorSpec.from_tensor, state)
    action = tf.TensorSpec(tf.nest.flatten(specs)[0].shape[:1], tf.int32)
    inputs = specs, action, tf.TensorSpec((2,), tf.int32)
    graph = tf.function(step, autograph=False).get_concrete_function(*inputs).graph
    seed, used = graph.inputs[len(tf.nest.flatten(inputs)) - 1], ancestors(graph.outputs)
    return seed.op in used or any(x.op_def.is_stateful and x.type not in _REPEATABLE for x in used)


def node_for(tree: Tree, edge: Tensor, state: Nest) -> Tensor:
    """Returns the row to go on from after each outcome, or NONE if it is to get a new node.

    Outcomes that never repeat would keep a tree one move deep. So an edge's nodes grow only as the
    root of its visits (Couëtoux et al. 2011), and the newest stands in for those that get none.
    """

    def compare(row: Tensor, found: Tensor, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        is_node, place = row != NONE, tf.maximum(row, 0)
        is_same = is_node
        for kept, new in zip(*map(tf.nest.flatten, (tree.nodes.state, state)), strict=True):
            is_same &= tf.reduce_all(flatten_rows(tf.gather(kept, place) == new), 1)
        older = tf.where(is_node & ~is_same, tf.gather(tree.nodes.sibling, place), NONE)
        return older, tf.where(is_same, row, found), count + tf.cast(is_node, tf.float32)

    newest, visits = tf.gather(tree.children, edge), tf.gather(tree.totals, edge)[:, 0]
    start = newest, tf.zeros_like(newest) + NONE, tf.zeros_like(visits)
    _, found, count = tf.while_loop(lambda row, *_: tf.reduce_any(row != NONE), compare, start)
    return tf.where((found == NONE) & (count * count > visits), newest, found)
