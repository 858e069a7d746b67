"""The chances of clipped, squashed and rounded Gaussian draws, against values worked by hand."""

import numpy as np
import pytest
import tensorflow as tf

from agents_tk.maths.distributions import Categorical
from agents_tk.maths.propensities import SATURATION, Placement, gaussian_log_chance
from exporters.formats.wrapper_stack import Affine

# The standard normal density at 0 and at 0.5, and its mass below 0.5, 1 and 1.5.
PEAK, AT_HALF = 0.398942, 0.352065
BELOW_HALF, BELOW_ONE, BELOW_THREE_HALVES = 0.691462, 0.841345, 0.933193


def chance(draw, placement, mean=0.0, std=1.0, squashed=False):
    scale, offset, low, high, *is_rounded = (np.array([x], float) for x in placement)
    placement = Placement(scale, offset, low, high, np.array([bool(is_rounded)]))
    tensors = (tf.constant([[x]], tf.float32) for x in (draw, mean, np.log(std)))
    return np.exp(gaussian_log_chance(*tensors, placement, squashed).numpy().item())


@pytest.mark.parametrize(
    ("draw", "placement", "options", "expected"),
    [
        (0.5, (2, 1, -1, 3), {}, AT_HALF / 2),
        (1.0, (2, 1, -1, 3), {}, 1 - BELOW_ONE),
        (-4.0, (2, 1, -1, 3), {"mean": 0.5}, 1 - BELOW_THREE_HALVES),
        (7.0, (1, 0, -np.inf, np.inf), {"mean": 5, "std": 4}, AT_HALF / 4),
        (-0.1, (1, 0, 0, np.inf), {"mean": -1}, BELOW_ONE),
        (0.3, (0, 2, 2, 2), {}, 1),
        # Rounded: the bin from 0.5 to 1.5, the tail from 1.5 on, and a bin of width 1e-12.
        (0.7, (1, 0, -2, 2, True), {}, BELOW_THREE_HALVES - BELOW_HALF),
        (1.6, (1, 0, -2, 2, True), {}, 1 - BELOW_THREE_HALVES),
        (0.5, (1e12, 0, -1e12, 1e12, True), {}, AT_HALF / 1e12),
    ],
)
def test_a_clipped_draw(draw, placement, options, expected):
    assert chance(draw, placement, **options) == pytest.approx(expected, rel=1e-4, abs=0)


@pytest.mark.parametrize(
    ("draw", "placement", "options", "expected"),
    [
        (0.0, (2, 0, -2, 2), {}, PEAK / 2),
        (0.5, (2, 0, -2, 2), {}, AT_HALF / 2 / 0.786448),  # The slope of tanh at 0.5.
        (20.0, (2, 0, -2, 2), {"std": SATURATION}, 1 - BELOW_ONE),
        # A wrapper clips at tanh(1).
        (1.2, (1, 0, -1, 0.761594), {}, 1 - BELOW_ONE),
        # The bin of 0 ends where the tanh is 0.5 / 1.081977, which is at 0.5.
        (0.1, (1.081977, 0, -1, 1, True), {}, 2 * BELOW_HALF - 1),
    ],
)
def test_a_squashed_draw(draw, placement, options, expected):
    assert chance(draw, placement, squashed=True, **options) == pytest.approx(expected, rel=1e-4)


def test_an_element_with_no_legal_choice_is_certain_to_take_the_first():
    legal = tf.constant([[[True, False, True], [False, False, False]]])
    distribution = Categorical(tf.math.log([[[1.0, 2.0, 3.0], [1.0, 2.0, 3.0]]]), legal)
    assert distribution.mode().numpy().tolist() == [[2, 0]]
    np.testing.assert_allclose(
        np.exp(distribution.log_chances()), [[[0.25, 0, 0.75], [1, 0, 0]]], atol=1e-6
    )


def test_two_affine_maps_make_one():
    first, second = Affine(1, [2], [3], [-5], [9]), Affine(-1, [0.5], [4], 3, 20)
    assert first.then(second).apply(np.array([-9.0, 0.0, 9.0])).tolist() == [3, 5, 9]
