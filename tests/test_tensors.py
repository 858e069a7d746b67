import numpy as np
import tensorflow as tf

from agents_tk.tensors import derive, permutations


def test_derived_seeds_do_not_collide(run):
    def two_levels(seed):
        children = derive(seed, tf.range(300)[:, None])
        return derive(children[:, None], tf.range(300)[None, :, None])

    assert len(np.unique(run(two_levels, [0, 0]).reshape(-1, 2), axis=0)) == 300 * 300


def test_permutations_are_uniform(run):
    orders = run(lambda seed: permutations(6000, 3, seed), [3, 4])
    kinds, counts = np.unique(orders, axis=0, return_counts=True)
    assert (np.sort(kinds, axis=1) == [0, 1, 2]).all()
    assert len(kinds) == 6
    assert np.abs(counts - 1000).max() < 120
