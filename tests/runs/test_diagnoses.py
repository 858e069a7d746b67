import numpy as np
import pytest

from agents_tk.runs.diagnoses import diagnose

STEPS = np.arange(20)
NOISE = np.random.default_rng(0).normal(size=20)
LEVELLED = 100 * (1 - 0.6**STEPS) + NOISE
HEALTHY = {
    "episode_return": LEVELLED,
    "loss": 1 + 0 * STEPS,
    "entropy": 0.7 * 0.9**STEPS,
    "explained_variance": 0.04 * STEPS,
    "approximate_kl": 0.01 + 0 * STEPS,
    "q_value": 100 * (1 - 0.9**STEPS),
}


def titles(changes, continuous_size=0):
    columns = {"env_steps": STEPS} | HEALTHY | changes
    log = {name: np.stack([STEPS[: len(x)], x], 1) for name, x in columns.items()}
    return [x.title for x in diagnose(log, {"entropy_coefficient": 0}, continuous_size)]


@pytest.mark.parametrize(
    ("changes", "title"),
    [
        ({"episode_return": []}, "No episode has ended."),
        ({"loss": []}, "The agent has not been updated."),
        ({"episode_return": [1, 2]}, "The run is too short to judge."),
        ({"episode_return": 20 + NOISE}, "The return has not improved."),
        ({"episode_return": -200 + 0 * STEPS}, "The return has not improved."),
        ({"episode_return": 5 * STEPS + NOISE}, "The return was still rising."),
        ({"episode_return": LEVELLED - 60 * (STEPS > 16)}, "The return has fallen from its best."),
        ({"val_episode_return": LEVELLED / 2}, "The greedy policy scores less than training did."),
        ({"entropy": 0.7 * 0.5**STEPS}, "The entropy has collapsed."),
        ({"explained_variance": NOISE / 50}, "The critic explains nothing."),
        ({"approximate_kl": 0.3 + 0 * STEPS}, "The updates are too large."),
        ({"q_value": 2.0**STEPS}, "The Q-values are running away."),
    ],
)
def test_each_fault_is_found_and_no_other(changes, title):
    assert titles(changes) == [title]


def test_a_healthy_run_has_none():
    assert titles({}) == titles({"val_episode_return": 100 + 0 * STEPS}) == []
    solved = {"episode_return": np.minimum(40 * STEPS, 500), "explained_variance": -1 + 0 * STEPS}
    assert titles(solved) == []
    assert titles({"val_episode_return": [100] * 19 + [99.9]}) == []
    assert titles({"val_episode_return": [98] + [100] * 19}) == []
    # A Gaussian's entropy may be below 0.
    assert titles({"entropy": 1.4 - 0.1 * STEPS}, continuous_size=1) == []
    assert titles({"entropy": 1.4 - 0.5 * STEPS}, 1) == ["The entropy has collapsed."]
