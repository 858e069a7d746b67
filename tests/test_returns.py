import numpy as np
import pytest

from agents_tk.maths.returns import (
    accumulated_rewards,
    generalized_advantages,
    lambda_returns,
    n_step_returns,
)


def column(*values):
    return np.array(values, bool if isinstance(values[0], bool) else np.float32)[:, None]


# With discount 0.5 and no episode's end, the errors are 1.5, 2.5 and 3.5.
@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [
        (False, False, [1.5 + 0.25 * 3.375, 2.5 + 0.25 * 3.5, 3.5]),
        (False, True, [1.5 + 0.25 * 2.5, 2.5, 3.5]),
        (True, False, [1.5, 0.0, 3.5]),
        (True, True, [1.5, 0.0, 3.5]),
    ],
)
def test_advantages_match_hand_computed_values(run, terminated, truncated, expected):
    advantages = run(
        lambda *arrays: generalized_advantages(*arrays, discount=0.5, gae_lambda=0.5),
        column(1, 2, 3),
        column(0.5, 2, 1),
        column(2, 5, 3),
        column(False, terminated, False),
        column(False, truncated, False),
    )
    assert advantages[:, 0] == pytest.approx(expected)


def test_accumulated_rewards_restart_after_an_end(run):
    carried, sums = run(
        lambda *arrays: accumulated_rewards(*arrays, discount=0.5),
        [4.0],
        column(1, 2, 3),
        column(False, True, False),
    )
    assert sums[:, 0] == pytest.approx([3, 3.5, 3])
    assert carried == pytest.approx([3])


def test_lambda_returns_mix_values_and_stop_at_each_kind_of_end(run):
    rewards, next_values = (
        np.float32([[1], [2], [3], [4], [5]]),
        np.float32([[10], [20], [30], [40], [50]]),
    )
    terminated = np.array([[False], [True], [False], [False], [False]])
    truncated = np.array([[False], [False], [True], [False], [False]])
    result = run(
        lambda *rows: lambda_returns(*rows, 0.5, 0.25), rewards, next_values, terminated, truncated
    )
    # 1 + 0.5 * (0.75 * 10 + 0.25 * 2), 2, 3 + 15, 4 + 0.5 * (0.75 * 40 + 0.25 * 30), 5 + 25
    assert result.ravel().tolist() == [5, 2, 18, 22.75, 30]


def test_n_step_returns_stop_at_the_last_row(run):
    rewards = np.float32([[1, 1, 1], [2, 2, 2], [4, 4, 4], [8, 8, 8]])
    terminated = np.arange(4)[:, None] == [9, 2, 3]
    sums, weights, ends = run(
        lambda *rows: n_step_returns(*rows, 0.5, 3), rewards, terminated, np.int32([3, 2, 1])
    )
    assert sums.tolist() == [[3, 3, 2], [6, 4, 2]]
    assert weights.tolist() == [[0.125, 0, 0.25], [0.125, 0, 0.5]]
    assert ends.tolist() == [[2, 2, 1], [3, 2, 1]]


@pytest.mark.parametrize("length", [1, 37, 64])
def test_long_sums_are_those_of_a_loop(length):
    generator = np.random.default_rng(0)
    rewards = np.float32(generator.normal(size=(length, 20)))
    ended, zeros = generator.random((length, 20)) < 0.03, np.zeros_like(rewards)
    forward, backward, earlier, later = zeros.copy(), zeros.copy(), 1, 0
    for row in range(length):
        forward[row] = 0.99 * earlier + rewards[row]
        earlier = forward[row] * ~ended[row]
        later = backward[~row] = rewards[~row] + 0.99 * later * ~ended[~row]
    found = accumulated_rewards(zeros[0] + 1, rewards, ended, 0.99)
    np.testing.assert_allclose(found[0], earlier, atol=1e-4)
    np.testing.assert_allclose(found[1], forward, atol=1e-4)
    found = generalized_advantages(rewards, zeros, zeros, ended, ended, 0.99, 1.0)
    np.testing.assert_allclose(found, backward, atol=1e-4)
