import hypothesis
import numpy as np
import tensorflow as tf
from hypothesis import strategies

from agents_tk.buffers.samplers import SumTree


@hypothesis.settings(max_examples=40, deadline=None, derandomize=True, database=None)
@hypothesis.given(
    strategies.sampled_from([1, 2, 16, 17, 256, 257, 5000]), strategies.integers(0, 999)
)
def test_finding_agrees_with_the_running_sum_of_a_list(size, seed):
    rng, tree, weights = np.random.default_rng(seed), SumTree(size), [0] * size
    for _ in range(3):
        slots = np.int32(rng.choice(size, min(size, 40), replace=False))
        values = np.float32([1, *rng.integers(4, size=len(slots) - 1)])
        tree.set(tf.constant(slots), values)
        for slot, value in zip(slots, values, strict=True):
            weights[slot] = int(value)
        owners = [slot for slot, weight in enumerate(weights) for _ in range(weight)]
        found, found_weights = tree.find(np.float32((np.arange(len(owners)) + 0.5) / len(owners)))
        assert found.numpy().tolist() == owners
        assert found_weights.numpy().tolist() == [weights[slot] for slot in owners]


def test_the_very_ends_find_no_empty_slot(run):
    tree = SumTree(1000)
    tree.set(tf.constant([5, 300, 700]), tf.constant([0.1, 1e-9, 0.7]))
    assert run(tree.find, np.float32([0, 1, 1.001]))[0].tolist() == [5, 700, 700]
