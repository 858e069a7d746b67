import numpy as np
import pytest
import tensorflow as tf

from agents_tk.core.randomness import derive, gumbel, integers, normal, permutations, uniform
from tests.forking import forked

SEED = [3, 4]


def chi_square(codes, cells):
    """How many standard deviations the counts are from those of even, independent draws."""
    counts = np.bincount(codes.ravel(), minlength=cells)
    statistic = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    return abs(statistic - (cells - 1)) / np.sqrt(2 * (cells - 1))


def test_derived_seeds_do_not_collide(run):
    def two_levels(seed):
        children = derive(seed, tf.range(300)[:, None])
        return derive(children[:, None], tf.range(300)[None, :, None])

    assert len(np.unique(run(two_levels, [0, 0]).reshape(-1, 2), axis=0)) == 300 * 300


def test_draws_are_the_same_in_every_mode(run):
    assert (run(lambda seed: uniform((50, 3), seed), SEED) == uniform((50, 3), SEED)).numpy().all()


@pytest.mark.parametrize("lag", [1, 2, 3, 16, 1024, 65_536])
def test_draws_at_any_distance_are_independent(lag):
    cells = (uniform((500_000,), [0, 0]).numpy() * 32).astype(int)
    assert chi_square(32 * cells[lag:] + cells[:-lag], 32 * 32) < 4


@pytest.mark.parametrize("other", [[1, 0], [0, 1], [0, 2**30], [-(2**31), 0]])
def test_close_seeds_give_independent_draws(other):
    one, two = (integers((500_000,), seed, 32).numpy() for seed in ([0, 0], other))
    assert chi_square(32 * one + two, 32 * 32) < 4


@pytest.mark.slow
def test_each_kind_has_its_range_and_moments():
    plain, wide = uniform((2**24,), SEED).numpy(), uniform((100_000,), SEED, -3.0, 5.0).numpy()
    assert 0 < plain.min() < 1e-6
    assert 1 - 1e-6 < plain.max() < 1
    assert (wide.min(), wide.mean(), wide.max()) == pytest.approx((-3, 1, 5), abs=0.03)
    for draw, mean, variance in [(normal, 0, 1), (gumbel, 0.5772, 1.6449)]:
        values = draw((2**24,), SEED).numpy()
        assert (values.mean(), values.var()) == pytest.approx((mean, variance), abs=0.005)


def test_permutations_are_uniform(run):
    orders = run(lambda seed: permutations(6000, 3, seed), SEED)
    kinds, counts = np.unique(orders, axis=0, return_counts=True)
    assert (np.sort(kinds, axis=1) == [0, 1, 2]).all()
    assert len(kinds) == 6
    assert np.abs(counts - 1000).max() < 120


def test_a_long_permutation_parts_neighbours():
    orders = permutations(50, 2047, SEED).numpy()
    assert (np.sort(orders, axis=1) == np.arange(2047)).all()
    assert chi_square(np.diff(orders, axis=1) % 2047 - 1, 2046) < 4


def test_a_large_draw_puts_no_table_into_the_xla_program():
    draw = tf.function(lambda seed: uniform((50_000, 2), seed), jit_compile=True)
    assert len(draw.experimental_get_compiler_ir(tf.constant([1, 2]))(stage="stablehlo")) < 50_000


@pytest.mark.slow
def test_a_seed_gives_the_same_bits_without_xla():
    """In a process of its own, where the graph optimiser and the threads are a user's."""
    code = """
import os, zlib, tensorflow as tf
del os.environ["TF_NUM_INTRAOP_THREADS"]
tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})
import agents_tk as atk
for _ in range(3):
    agent = atk.SAC("Pendulum-v1", seed=0, hidden_units=(8,), warmup_steps=8, batch_size=8)
    agent.compile(jit_compile=False)
    agent.fit("Pendulum-v1", 512, epochs=1, verbose=0)
    print(zlib.crc32(b"".join(weight.tobytes() for weight in agent.get_weights())))
"""
    first, *others = forked("-c", code).stdout.split()
    assert others == [first] * 2
