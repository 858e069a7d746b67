import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from agents_tk.networks.reward_scaling import RewardOffset, RewardScaler, RewardUnit
from agents_tk.types import Transition


def column(values, dtype=tf.float32):
    return tf.cast(tf.constant(values)[:, None], dtype)


def units_after(rollouts, ends=True):
    scaler, units = RewardScaler(), []
    for rewards in rollouts:
        ended, weights = column([ends] * len(rewards), tf.bool), column([1] * len(rewards))
        scaler.update(column(rewards), ended, weights, 0.5)
        units.append(float(scaler.unit()))
    return units


def test_rewards_are_divided_by_the_size_of_their_discounted_sum():
    # The sums were 4 and then 6.
    assert units_after([[4], [4]], ends=False) == pytest.approx([4, 26**0.5])


def test_a_glitch_is_forgotten_at_once_and_a_prize_that_recurs_is_kept():
    assert units_after([[1e9], [2], [2]]) == pytest.approx([1e9, 2, 2])
    # What is carried over from the glitch is at most 2 / (1 - 0.5), and half of it is left.
    assert units_after([[1e9], [2]], ends=False)[1] == pytest.approx(4)
    units = units_after([[1e4], [1], [1], [1], [1], [1]] * 5)
    assert min(units[:6]) == 1
    assert min(units[-12:]) > 1000


def test_rollouts_without_a_reward_do_not_count_as_small_ones():
    assert units_after([[1e6], [0], [0], [0]])[-1] == pytest.approx(5e5)


def unit_after(*rollouts, offset=0.0):
    unit = RewardUnit()
    for rewards in rollouts:
        rows = Transition(*[None] * 8)._replace(reward=column(rewards))
        unit.update(rows._replace(valid=tf.ones_like(rows.reward, tf.bool)), offset)
    return unit


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([0, 0], 1),
        ([1, -1, 0], 1),
        ([-0.001] * 99 + [1], 1),  # Small costs beside a prize.
        ([1] * 99 + [-1e4], 1),  # A rare penalty.
        ([5, 20], 1),
        ([30, 30], 9),
        ([1e5, 0, 1e7], 1e6),
        ([1e-7, 0, -1e-6], 1e-6),
    ],
)
def test_only_rewards_of_an_unusual_size_get_a_unit(rewards, expected):
    assert float(unit_after(rewards).unit()) == pytest.approx(expected, rel=1e-4)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(power=st.floats(-12, 12))
def test_rewards_of_any_size_come_out_between_1_and_22(power):
    unit = unit_after([10**power, 0.0])
    assert 0.999 < float(unit(tf.constant(10.0**power))) < 22
    assert float(unit.undo(unit(tf.constant(10.0**power)))) == pytest.approx(10**power)


def test_a_glitch_counts_as_the_next_largest_until_it_recurs():
    shown = tf.constant([1e9, -1e9, 1.0])
    rollouts = [[1e9, 1e9, 1], [2.0] * 99]
    assert unit_after(*rollouts)(shown).numpy().tolist() == [2, -2, 1]
    assert unit_after(*rollouts, [1e9])(shown).numpy().tolist() == [1e9, -1e9, 1]
    assert unit_after([-0.1] * 99, [100])(tf.constant(100.0)).numpy() == 100


TERMINATES, GOES_ON = [False, True], [False, False]


@pytest.mark.parametrize(
    ("rewards", "ends", "expected"),
    [
        ([999, 1001], [(GOES_ON, 0, 0), (GOES_ON, 1, 7), (GOES_ON, 1, 9)], 1000),
        ([999, 1001], [(TERMINATES, 1, 30), (GOES_ON, 0, 0), (TERMINATES, 1, 30)], 1000),
        # The policy has a say in how long it is paid, so the offset is an incentive.
        ([999, 1001], [(TERMINATES, 1, 30), (TERMINATES, 1, 31), (TERMINATES, 1, 30)], 0),
        ([999, 1001], [(GOES_ON, 1, 30), (TERMINATES, 1, 30)], 0),
        ([9, 11], [(GOES_ON, 0, 0)], 0),
        ([-1, -1], [(GOES_ON, 0, 0)], 0),
    ],
)
def test_a_large_offset_is_left_out_only_while_that_changes_no_policy(rewards, ends, expected):
    offset = RewardOffset()
    for terminated, *totals in ends:
        rows = column(rewards), column(terminated, tf.bool), column([1, 1])
        offset.update(*rows, *np.float32(totals))
    assert offset.value.numpy() == expected
