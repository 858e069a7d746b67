import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from agents_tk.networks.normalization import ObservationNormalizer, Pixels


def test_statistics_merge_to_those_of_all_valid_rows(run):
    generator = np.random.default_rng(0)
    rows = np.float32(1000 + generator.normal(size=(3, 50, 2)) + np.arange(3)[:, None, None])
    weights = np.float32(generator.random((3, 50)) < 0.7)
    normalizer = ObservationNormalizer([None, (2,)])

    def update_and_apply(rows, weights):
        for index in range(3):
            normalizer.update({"id": weights[index], "x": rows[index]}, weights[index])
        return normalizer({"id": tf.constant([7]), "x": rows[0]})

    result = run(update_and_apply, rows, weights)
    valid = rows[weights > 0].astype(float)
    np.testing.assert_allclose(result["x"], (rows[0] - valid.mean(0)) / valid.std(0), atol=1e-3)
    assert result["id"].tolist() == [7]


def trained_on(*batches):
    normalizer = ObservationNormalizer([()])
    for rows in batches:
        normalizer.update(tf.constant(rows, tf.float32), tf.ones(len(rows)))
    return lambda *values: normalizer(tf.constant(values, tf.float32)).numpy().tolist()


def test_an_element_that_never_varied_is_ignored_whatever_padding_rows_hold(run):
    normalizer = ObservationNormalizer([()])

    def update_and_apply(rows, weights):
        for _ in range(3):
            normalizer.update(rows, weights)
        return normalizer(tf.constant([1000.1, 999.1, 2000.0]))

    rows, weights = np.float32([0, *[1000.1] * 777, 3]), np.float32([0, *[1] * 777, 0])
    assert run(update_and_apply, rows, weights).tolist() == [0, 0, 0]


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(power=st.floats(-12, 9), shift=st.floats(-1e4, 1e4))
def test_the_units_make_no_difference(power, shift):
    def in_units(*values):
        return [10**power * (value + shift) for value in values]

    standardize = trained_on(in_units(-1, 1), in_units(-7, 7))
    assert standardize(*in_units(0, 5, -10, 100)) == pytest.approx([0, 1, -2, 10], abs=0.01)


@pytest.mark.parametrize("place", [0, 50, 99])
def test_a_glitch_does_not_drown_the_other_values(place):
    rows = np.tile([-1.0, 1.0], 50)
    rows[place] = 1e12
    for batches in ([rows], [rows[place - 1 :: -2][:9], rows]):
        low, high, glitch = trained_on(*batches)(-1, 1, 1e12)
        assert high - low > 0.5
        assert glitch == 10


@pytest.mark.parametrize("sentinel", [9999, -9999])
@pytest.mark.parametrize("share", [0.02, 0.1, 0.6])
@pytest.mark.slow
def test_a_sentinel_that_recurs_does_not_drown_them_either(sentinel, share):
    generator = np.random.default_rng(0)
    rows = np.where(
        generator.random((50, 64)) < share, sentinel, generator.uniform(0, 10, (50, 64))
    )
    low, high, far = trained_on(*rows, [sentinel] * 64)(0, 10, sentinel)
    assert (high - low > 1, abs(far)) == (True, 10)


def test_a_rare_flag_keeps_its_true_statistics():
    assert trained_on([0.0] * 24 + [1.0])(0, 1) == pytest.approx([-(24**-0.5), 24**0.5])


def test_each_channel_is_stretched_over_what_it_has_shown(run):
    bounds = Pixels(np.zeros((1, 1, 3), np.float32), np.float32([[[10, 255, 255]]]))
    normalizer = ObservationNormalizer([None], {0: bounds})

    def update_and_apply(first, second, shown):
        for images in (first, second):
            normalizer.update(images, tf.ones(1))
        return normalizer(shown), normalizer.undo(normalizer(shown))

    def image(*pixels):
        return np.uint8([[pixels]])

    images = image([1, 0, 7], [3, 255, 7]), image([5, 9, 7], [2, 9, 7]), image([2, 51, 8])
    stretched, undone = run(update_and_apply, *images)
    np.testing.assert_allclose((stretched / bounds.high).ravel(), [0.25, 0.2, 0], 1e-6)
    np.testing.assert_allclose(undone.ravel(), [2, 51, 7], 1e-6)
