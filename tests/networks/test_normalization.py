import numpy as np
import pytest
import tensorflow as tf

from agents_tk.networks.normalization import ObservationNormalizer, RewardScaler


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


def test_a_constant_feature_becomes_zero_and_an_outlier_is_clipped():
    normalizer = ObservationNormalizer([()])
    normalizer.update(tf.fill([777], 1000.1), tf.ones(777))
    assert normalizer(tf.constant([1000.1, 2000.0])).numpy().tolist() == [0, 10]


def test_rewards_are_divided_by_the_size_of_their_discounted_sum():
    scaler = RewardScaler()
    for _ in range(2):
        scaler.update(tf.constant([[4.0]]), tf.constant([[False]]), tf.ones((1, 1)), 0.5)
    # The sums were 4 and then 6.
    assert float(scaler(tf.constant(1.0))) == pytest.approx(26**-0.5)
