import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import agents_tk as atk
import exporters
from agents_tk.maths.returns import search_returns
from agents_tk.search import TreeSearch
from tests.helpers import all_weights, same_weights

SEED = tf.constant([0, 0])
GAME = atk.envs.make("tictactoe")
# The mover is 1. It can win at 2; must block at 5; and has one cell left.
BOARDS = np.float32(
    [[1, 1, 0, -1, -1, 0, 0, 0, 0], [1, 0, 0, -1, -1, 0, 0, 0, 1], [1, -1, 1, 1, -1, -1, -1, 1, 0]]
)


def blank(observation):
    rows = tf.shape(tf.nest.flatten(observation)[0])[0]
    return tf.zeros((rows, 9)), tf.zeros(rows)


@pytest.mark.slow
@pytest.mark.parametrize("network", [None, blank], ids=["uct", "puct"])
def test_it_wins_blocks_and_keeps_to_legal_moves(network):
    search = TreeSearch(GAME, 200, network=network).compiled()
    found = search(BOARDS, GAME.observe(BOARDS), SEED)
    assert found.action.numpy().tolist() == [2, 5, 8]
    assert found.value.numpy()[[0, 2]].tolist() == [1, 0]
    assert found.visits.numpy().sum(1).tolist() == [200] * 3
    assert not found.visits.numpy()[BOARDS != 0].any()


def test_a_compiled_search_takes_a_prior_for_its_roots():
    search = TreeSearch(GAME, 1, network=blank).compiled(lambda prior: 0 * prior + np.eye(9)[7])
    start = GAME.reset(2, SEED)
    for call in (search, tf.function(search, autograph=False)):
        assert call(*start, seed=SEED).action.numpy().tolist() == [7, 7]
    with pytest.raises(ValueError, match=r"batches of \[2, 3\]"):
        search(BOARDS, start[1], SEED)


class Twice(atk.Game):
    """Move 0 ends it with 0.25. Move 1 keeps the turn, and 2 passes it; the next move then wins."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def reset(self, batch_size, seed):
        return tf.zeros(batch_size, tf.int64), tf.zeros(batch_size, tf.int64)

    def step(self, state, action, seed):
        reward = tf.where(state > 0, 1.0, 0.25 * tf.cast(action == 0, tf.float32))
        return action, action, reward, (state > 0) | (action == 0), False

    def player(self, state):
        return state // 2


def test_values_follow_whose_turn_it_is_and_stop_at_the_end(run):
    def network(observation):
        return tf.zeros((1, 3)), tf.gather([0.0, 1.0, 1.0], observation)

    def search(state, discount):
        return TreeSearch(Twice(), 20, network=network, discount=discount)(state, state, SEED)

    found = run(search, np.array([0]), 0.5)
    assert (found.action[0], found.value[0]) == (1, 0.5)
    assert found.visits[0, 1] > found.visits[0, 0] > found.visits[0, 2]


@pytest.mark.slow
def test_uct_balances_a_pole_by_search_alone():
    env = atk.envs.make("CartPole-v1")
    search = TreeSearch(env, 32, playout_steps=30)

    @tf.function(jit_compile=True, autograph=False)
    def advance(state, observation, seed):
        return env.step(state, search(state, observation, seed).action, seed)

    (state, observation), falls = env.reset(8, SEED), 0
    for time in range(60):  # A random policy lasts for about 22.
        state, observation, _, terminated, _ = advance(state, observation, SEED + time)
        falls += terminated.numpy().sum()
    assert falls == 0


def test_search_returns_by_hand(run):
    rewards, estimates = (
        np.float32([[0], [0], [1], [0], [0]]),
        np.float32([[8], [4], [2], [6], [3]]),
    )
    factors, is_cut = np.float32([[-1], [0.5], [0], [-1], [-1]]), np.arange(5)[:, None] == 3
    found = run(search_returns, rewards, estimates, factors, is_cut, 0.5)
    assert found[:, 0].tolist() == [4 - 0.5 * 2.375, 2 + 0.25 * 1.5, 1.5, 6, 3]


@pytest.mark.slow
def test_alphazero_saves_and_exports_with_or_without_its_search(tmp_path):
    agent = atk.AlphaZero("tictactoe", seed=0, simulations=4, hidden_units=[8], rollout_length=8)
    agent.compile(jit_compile=False)
    agent.fit("tictactoe", 128, verbose=0)
    agent.save(tmp_path / "agent.keras")
    agent, before = keras.saving.load_model(tmp_path / "agent.keras"), agent
    assert same_weights(all_weights(agent), all_weights(before))
    observation = tf.nest.map_structure(np.asarray, GAME.observe(BOARDS))
    plain, searching = (
        exporters.load_policy(agent.export(tmp_path / "policy", n)) for n in (0, 100)
    )
    assert plain.act(observation)[0].tolist() == agent.act(observation)[0].tolist()
    for policy in (searching, agent.with_search(100)):
        assert policy.act(observation)[0].tolist() == [2, 5, 8]
    assert searching.act(observation, greedy=False)[0][2] == 8


class Variant(atk.envs.TicTacToe):
    def __init__(self, stake=1):
        super().__init__()
        self.stake = stake


def test_alphazero_keeps_to_the_rules_that_it_was_made_for(tmp_path):
    atk.AlphaZero(Variant(2), hidden_units=[]).save(tmp_path / "agent.keras")
    agent = keras.saving.load_model(tmp_path / "agent.keras", {"Variant": Variant})
    assert agent.policy.game.stake == 2
    with pytest.raises(ValueError, match="searches the game that it was made for"):
        agent.fit(Variant(), 1)
    with pytest.raises(TypeError, match="whose turn it is"):
        atk.envs.TimeLimit(Variant(), 5)


def test_what_alphazero_cannot_play_is_named():
    with pytest.raises(ValueError, match="needs a `Game`"):
        atk.AlphaZero("CartPole-v1")
    with pytest.raises(ValueError, match="`game` needs a `state_of`"):
        atk.AlphaZero(Twice(), game=Twice())
    with pytest.raises(ValueError, match="needs a game with `state_of"):
        (agent := atk.AlphaZero(Twice())).with_search(4)
    with pytest.raises(ValueError, match="needs a `Game`"):
        agent.fit(atk.envs.Versus(Twice()), 1)
    with pytest.raises(ValueError, match="one `Discrete` choice"):
        TreeSearch(atk.envs.make("Pendulum-v1"), 4)
