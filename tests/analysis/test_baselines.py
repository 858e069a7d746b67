"""Functions and chance, as policies."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation

import agents_tk as atk
from tests.toy_envs import Bandit, Counter, Days, Masked

HYBRID = spaces.Dict(kind=spaces.Discrete(3, start=5), size=spaces.Box(0, 2, (2,)))


def returns(policy, env, **options):
    return atk.evaluate(policy, env, per_episode=True, verbose=0, **options)["episode_return"]


def test_a_function_is_given_one_observation_and_each_episode_is_reported():
    env = Bandit(reward=lambda seen, action: seen[0] * (2 * action - 1))
    expected = [abs(Bandit().reset(seed=3 + i)[0][0]) for i in range(4)]
    assert returns(lambda x: x[0] > 0, env, episodes=4, seed=3) == pytest.approx(expected)
    assert returns(lambda x: int(x[2] + x[3] > 0), "CartPole-v1", episodes=3).min() > 100


def test_a_function_may_answer_in_plain_values():
    env = Bandit(action_space=HYBRID, reward=lambda _, x: x["kind"] + x["size"].sum())
    assert returns(lambda _: {"kind": 6.0, "size": [0.5, 2]}, env, episodes=1) == [8.5]


@pytest.mark.parametrize("route", ["info", "observation", "method"])
def test_masks_reach_a_function_and_bind_chance(route):
    def last_legal(observation, action_mask):
        assert route != "observation" or (observation["action_mask"] == action_mask).all()
        return np.flatnonzero(action_mask)[-1]

    assert returns(last_legal, Masked(route)).tolist() == [4] * 20
    assert returns("random", Masked(route), episodes=100).mean() == pytest.approx(2, abs=0.35)
    with pytest.raises(ValueError, match=r"has returned 0\. .* needs a parameter `action_mask`"):
        returns(lambda _: 0, Masked(route))


def test_a_function_keeps_a_state_for_each_episode():
    def count(observation, state):
        return int(state == 2), (state or 0) + 1

    env = Bandit(reward=lambda _, action: action, length=5)
    assert returns(count, env, episodes=3).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (2, "must lie in"),
        (0.5, "must lie in"),
        ([0, 1], "shape"),
        (None, "numbers"),
        (np.nan, "lie"),
    ],
)
def test_an_answer_outside_the_space_is_named(answer, message):
    def rule(observation):
        return answer

    with pytest.raises(ValueError, match=f"rule has returned .*{message}"):
        returns(rule, Counter)


def test_a_function_that_cannot_play_is_told_why():
    with pytest.raises(TypeError, match="may take `action_mask` and `state` by those names"):
        returns(lambda observation, mask: 0, Masked)
    with pytest.raises(ValueError, match="normalised observations"):
        returns(lambda _: 0, NormalizeObservation(Counter()))


def test_chance_follows_the_seed_and_plays_games():
    first, again, other = (returns("random", "tictactoe", seed=seed) for seed in (0, 0, 1))
    assert first.tolist() == again.tolist() != other.tolist()
    with pytest.raises(TypeError, match="A policy is an agent"):
        returns(3, Counter)


def test_a_function_starts_at_the_first_of_an_envs_scenarios():
    assert returns(lambda _: 0, Days, episodes=3).tolist() == [1, 2, 3]
