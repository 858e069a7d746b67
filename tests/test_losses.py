import math

import numpy as np
import pytest

from agents_tk.maths import losses

RATIOS = [1.5, 0.5, 1.1, 5.0, 0.5]
ADVANTAGES = [2.0, 2.0, 2.0, -1.0, -1.0]


@pytest.mark.parametrize(("dual_clip", "fourth"), [(None, 5.0), (3.0, 3.0)])
def test_clipped_surrogate(run, dual_clip, fourth):
    loss = run(lambda r, a: losses.clipped_surrogate(r, a, 0.2, dual_clip), RATIOS, ADVANTAGES)
    assert loss == pytest.approx([-2.4, -1.0, -2.2, fourth, 0.8])


@pytest.mark.parametrize(("clip_range", "expected"), [(None, [1, 16]), (0.5, [6.25, 16])])
def test_value_error(run, clip_range, expected):
    arrays = [2.0, -1.0], [3.0, 3.0], [0.0, 0.0]
    assert run(lambda *x: losses.value_error(*x, clip_range), *arrays) == pytest.approx(expected)


def test_approximate_kl(run):
    assert run(losses.approximate_kl, [0.0, math.log(2)]) == pytest.approx([0, 0.3068528])


def test_standardize_ignores_weightless_rows(run):
    assert run(losses.standardize, [1.0, 5.0, 9.0], [1.0, 1.0, 0.0]) == pytest.approx([-1, 1, 3])


def test_one_quantile_gives_the_huber_loss(run):
    result = run(losses.quantile_huber, [[1.0], [1.0]], [[1.5], [-2.0]])
    assert result.tolist() == [0.125, 2.5]


def test_quantiles_weigh_errors_by_their_side(run):
    # The levels are 1/4 and 3/4, and the errors -0.5 and 3, then -2.5 and 1.
    expected = 2 * (0.75 * 0.125 + 0.25 * 2.5 + 0.25 * 2 + 0.75 * 0.5) / 4
    assert run(losses.quantile_huber, [[0.0, 2.0]], [[-0.5, 3.0]]).tolist() == [expected]


def test_explained_variance():
    targets, weights = [0.0, 2.0, 4.0, 99.0], [1.0, 1.0, 1.0, 0.0]
    found = [
        float(losses.explained_variance(*map(np.float32, (values, targets, weights))))
        for values in ([5, 7, 9, 0], [1, 2, 3, 0], [2, 2, 2, 0], [4, 2, 0, 0])
    ]
    assert found == pytest.approx([1, 0.75, 0, -1], abs=1e-6)
