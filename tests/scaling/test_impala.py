import numpy as np
import pytest
import tensorflow as tf

import agents_tk as atk
import exporters
from agents_tk.core.intervals import student_quantile
from agents_tk.maths.returns import one_step_errors, upgoing_advantages, v_trace
from agents_tk.runs.seeds import summarize


def column(*values):
    return np.float32(values)[:, None]


def test_v_trace_by_hand(run):
    # The episode ends in the third row. The weights are 0.5, 1.5, 1, 0.25; the traces 0.5 and 1.
    errors, ratios, decays = column(1, 2, -4, 8), column(0.5, 3, 1, 0.25), column(0.5, 0.5, 0, 0.5)
    corrections, advantages = run(v_trace, errors, ratios, decays, 0.5, 1.5)
    second = 1.5 * 2 + 0.5 * 0.5 * 1 * -4
    assert corrections[:, 0].tolist() == [0.5 + 0.5 * 0.5 * 0.5 * second, second, -4, 2]
    assert advantages[:, 0].tolist() == [0.5 * (1 + 0.5 * second), 1.5 * (2 + 0.5 * -4), -4, 2]


def test_on_policy_v_trace_is_the_n_step_return():
    rewards, values = column(1, 2, 4), column(7, -3, 5, 16)
    errors = one_step_errors(rewards, values[:-1], values[1:], np.zeros((3, 1), bool), 0.5)
    corrections, _ = v_trace(errors, tf.ones((3, 1)), tf.fill((3, 1), 0.5), 1.0, 1.0)
    assert (values[:-1] + corrections)[:, 0].numpy().tolist() == [1 + 1 + 1 + 2, 2 + 2 + 4, 4 + 8]


def test_upgo_by_hand(run):
    # With no discount the one-step estimates are 2, 3, 1 and 2, against the values 5, 2, 2 and 1.
    rewards, values = column(0, 1, 0, 2), column(5, 2, 2, 1, 0)
    found = run(upgoing_advantages, rewards + values[1:] - values[:-1], column(1, 1, 1, 0))
    returns = [
        0 + (1 + 2),
        1 + 2,
        0 + 2,
        2,
    ]  # The third action was a poor one, so row 1 bootstraps.
    assert found[:, 0].tolist() == [-2, 1, 0, 1] == (returns - values[:-1, 0]).tolist()


@pytest.mark.slow
def test_it_learns_cartpole_with_upgo(tmp_path):
    agent = atk.IMPALA("CartPole-v1", seed=0, upgo_coefficient=1.0)
    agent.fit("CartPole-v1", 200_000, verbose=0)
    policy = exporters.load_policy(agent.export(tmp_path))
    assert atk.evaluate(policy, "CartPole-v1")["episode_return"] > 300


def test_the_interval_over_seeds(tmp_path):
    assert [student_quantile(n) for n in (1, 4, 30)] == pytest.approx(
        [12.706, 2.776, 2.042], abs=1e-3
    )
    summary = summarize(tmp_path, {0: 1, 1: 2, 2: 6})
    reach = 4.303 * (7 / 3) ** 0.5
    assert summary["interval"] == pytest.approx([3 - reach, 3 + reach], abs=1e-3)
