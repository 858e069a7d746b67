"""Searching where a move has several outcomes. The expected values are worked out by hand."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import agents_tk as atk
import exporters
from agents_tk.core.randomness import uniform
from agents_tk.search import TreeSearch, chance, tree_search

SEED = tf.constant([0, 0])


class Gamble(atk.Game):
    """Move 0 ends it with `sure`. Move 1 draws, and the same player may then guess at a sign.

    The draw pays `prize` with a chance of a half, and ends the game with the chance `risk`.
    Otherwise it shows a sign, of any size if `blurred`. A right guess pays 1, and a wrong one -1.
    """

    observation_space, action_space = spaces.Box(-2, 2, ()), spaces.Discrete(2)

    def __init__(self, sure, risk=0.0, prize=0.0, blurred=False):
        self.sure, self.risk, self.prize, self.blurred = sure, risk, prize, blurred

    def reset(self, batch_size, seed):
        return tf.zeros(batch_size), tf.zeros(batch_size)

    def step(self, state, action, seed):
        fall, luck, side = tf.unstack(uniform((3, tf.size(state)), seed), 3)
        shown = tf.where(side < 0.5, -1.0, 1.0) * (1 + side * self.blurred)
        first = tf.where(action == 0, self.sure, self.prize * tf.cast(luck < 0.5, tf.float32))
        reward = tf.where(state == 0, first, tf.where((state > 0) == (action == 1), 1.0, -1.0))
        return shown, shown, reward, (state != 0) | (action == 0) | (fall < self.risk), False

    def player(self, state):
        return tf.zeros_like(state, tf.int32)

    def state_of(self, observation):
        return observation


def knowing(observation):
    """Once a sign shows, it has the right move and the right value."""
    return 20 * tf.stack([-observation, observation], 1), tf.abs(tf.sign(observation))


def search(env, simulations, xla=False, rows=64, **options):
    call = TreeSearch(env, simulations, **options).__call__
    found = tf.function(call, jit_compile=xla, autograph=False)(*env.reset(rows, SEED), SEED)
    return tf.nest.map_structure(np.asarray, found)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "action", "value"),
    [
        (Gamble(0.6, risk=0.75), 0, 0.6),  # The draw is worth 0.25.
        (Gamble(0.0, risk=0.25), 1, 0.75),
        (Gamble(0.0, risk=0.25, prize=0.5, blurred=True), 1, 0.25 + 0.75),
    ],
    ids=["bad risk", "good risk", "no outcome twice"],
)
def test_a_move_is_worth_the_mean_of_its_outcomes(game, action, value):
    found = search(game, 200, xla=game.blurred, network=knowing)
    assert (found.action == action).all()
    # Each tree by itself: one that kept a first prize would be off by 0.25.
    assert found.value == pytest.approx(value, abs=0.15)
    assert found.value.mean() == pytest.approx(value, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("blurred", "least"), [(False, 0.9), (True, 0.7)])
def test_the_next_move_is_chosen_for_the_outcome(blurred, least):
    """The draw is worth 1, less what exploring costs. Blind to the sign, it would be worth 0."""
    found = search(Gamble(0.2, blurred=blurred), 600, rows=16, exploration=2**-0.5)
    assert (found.action == 1).mean() > 0.9
    assert least < found.value[found.action == 1].mean() <= 1


def test_without_chance_no_step_is_repeated_and_repeating_would_change_nothing(monkeypatch):
    verdicts, game = [], atk.envs.make("tictactoe")

    def judge(*arguments):
        verdicts.append(chance.has_chance(*arguments))
        return len(verdicts) > 1

    monkeypatch.setattr(tree_search, "has_chance", judge)
    once, anew = (search(game, 40, rows=4) for _ in range(2))
    assert verdicts == [False, False]
    tf.nest.map_structure(np.testing.assert_array_equal, once, anew)


@pytest.mark.slow
def test_an_export_searches_by_chance_too(tmp_path):
    agent = atk.AlphaZero(Gamble(0.6, risk=0.75), seed=0, hidden_units=[])
    policy = exporters.load_policy(agent.export(tmp_path, simulations=300))
    assert policy.act(np.zeros(16, np.float32))[0].tolist() == [0] * 16
