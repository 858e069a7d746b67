import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from agents_tk.core.types import Transition
from agents_tk.networks.reward_scaling import RewardOffset, RewardScaler, RewardUnit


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


def unit_after(*rollouts, ends=False, is_on=lambda: True):
    unit = RewardUnit(is_on)
    for rewards in rollouts:
        valid = column([True] * len(rewards), tf.bool)
        unit.update(Transition((), (), column(rewards), valid & ends, (), (), (), valid))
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
        ([-0.1] * 99, 1),  # Costs add up.
        ([-1e-6] * 99, 3e-5),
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


def test_costs_of_single_steps_do_not_add_up():
    assert float(unit_after([-1e-6] * 99, ends=True).unit()) == pytest.approx(1e-6)


def test_a_unit_that_is_turned_off_leaves_rewards_as_they_are():
    switch, reward = [True], tf.constant(1e6)
    unit = unit_after([1e6], is_on=lambda: switch[0])
    assert float(unit(reward)) == pytest.approx(1, rel=1e-4)
    switch[0] = False
    assert list(map(float, (unit(reward), unit.undo(reward), unit.unit()))) == [1e6, 1e6, 1]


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
        ([-999, -1001], [(GOES_ON, 1, 25)], -980),  # The rest drives the search for a goal.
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


def test_an_offset_is_chosen_again_once_the_rewards_have_left_it():
    offset, found = RewardOffset(), []
    for rewards in ([999, 1001], [1099, 1101], [199, 201], [0, 1]):
        offset.update(column(rewards), column(GOES_ON, tf.bool), column([1, 1]), 0.0, 0.0)
        found.append(offset.value.numpy())
    assert found == [1000, 1000, 200, 0]
