import numpy as np
import pytest

from agents_tk.returns import accumulated_rewards, generalized_advantages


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
