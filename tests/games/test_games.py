"""The built-in games beside PettingZoo's, and PettingZoo's own envs."""

import numpy as np
import pettingzoo
import pytest
import tensorflow as tf
from gymnasium import spaces
from pettingzoo.classic import connect_four_v3, tictactoe_v3

import agents_tk as atk
from exporters import PolicySpec
from tests.helpers import small_agent

SEED = tf.constant([0, 0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "module"), [("tictactoe", tictactoe_v3), ("connect_four", connect_four_v3)]
)
def test_random_games_go_as_in_pettingzoo(name, module):
    ours, theirs, generator, results = (
        atk.envs.make(name),
        module.raw_env(),
        np.random.default_rng(0),
        set(),
    )
    atk.envs.check_env(ours)
    assert ours.observation_space == theirs.observation_space(theirs.possible_agents[0])
    step = tf.function(ours.step, autograph=False)
    for _ in range(60):
        (state, seen), is_over = ours.reset(1, SEED), False
        theirs.reset()
        while not is_over:
            mover, expected = theirs.agent_selection, theirs.last()[0]
            assert all(np.array_equal(seen[key][0], expected[key]) for key in expected)
            assert theirs.possible_agents[int(ours.player(state)[0])] == mover
            np.testing.assert_array_equal(ours.state_of(seen), state)
            theirs.step(action := generator.choice(np.flatnonzero(expected["action_mask"])))
            state, seen, reward, (is_over,), _ = step(state, tf.constant([action]), SEED)
            assert (reward[0], is_over) == (theirs.rewards[mover], theirs.terminations[mover])
        results.add((mover, float(reward[0])))
    assert len(results) >= 2 + (name == "tictactoe")


class AlwaysCentre:
    def __init__(self):
        spec = small_agent("tictactoe").spec
        self.spec = PolicySpec(spec.observation, spec.action, action_mask=spec.action_mask)

    def act(self, observation, state=None, action_mask=None, greedy=True):
        return np.full(len(action_mask), 4), ()


def test_an_illegal_move_and_an_unfit_opponent_are_named():
    game, cheat = atk.envs.make("tictactoe"), AlwaysCentre()
    state = game.step(game.reset(1, SEED)[0], [4], SEED)[0]
    with pytest.raises(
        ValueError, match=r"action 4 is illegal. The legal ones are \[0, 1, 2, 3, 5"
    ):
        game.step(state, [4], SEED)
    with pytest.raises(ValueError, match=r"Env \d+, step \d: The action 4 is illegal"):
        atk.evaluate(cheat, game)
    with pytest.raises(Exception, match="The opponent's action 4 is illegal"):
        atk.evaluate(small_agent(game), atk.envs.Versus(game, cheat))
    with pytest.raises(
        ValueError, match=r"`opponent` cannot play this game.*observation/observation"
    ):
        atk.envs.Versus("connect_four", cheat)
    for rival, message in [
        (small_agent("connect_four"), "cannot play this game"),
        (small_agent(game, hidden_units=[3]), "must be an agent with the same networks"),
    ]:
        with pytest.raises(ValueError, match=rf"`rivals\[0\]` {message}"):
            small_agent(game).fit(game, 1, callbacks=[atk.callbacks.SelfPlay(rivals=[rival])])


class Gifts(pettingzoo.ParallelEnv):
    """Giving costs the giver 1, and brings the other 4. The second agent leaves a step early."""

    possible_agents = ("early", "late")
    metadata = {"name": "gifts", "is_parallelizable": True}  # noqa: RUF012
    render_mode = None

    def observation_space(self, agent):
        return spaces.Discrete(4)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert actions.keys() == set(self.agents)
        self.time, given = self.time + 1, sum(actions.values())
        rewards = {agent: 4 * (given - gives) - gives for agent, gives in actions.items()}
        ends = {agent: self.time == 2 + (agent == "late") for agent in actions}
        self.agents = [agent for agent in actions if not ends[agent]]
        seen, infos = dict.fromkeys(actions, self.time), {agent: {} for agent in actions}
        return seen, rewards, ends, dict.fromkeys(actions, False), infos


@pytest.mark.slow
@pytest.mark.parametrize("turn_based", [False, True])
@pytest.mark.parametrize("team_reward", [False, True])
def test_a_shared_policy_gives_only_for_a_team_reward(turn_based, team_reward):
    env = pettingzoo.utils.parallel_to_aec(Gifts()) if turn_based else Gifts()
    env = atk.envs.from_pettingzoo(env, team_reward=True) if team_reward else env
    agent = small_agent(env, learning_rate=0.02, rollout_length=128, update_epochs=4)
    history = agent.fit(env, 2048, verbose=0).history
    assert agent.act([0, 1])[0].tolist() == [team_reward] * 2
    assert history["episode_length"][-1] == pytest.approx(2.5, abs=0.2)


@pytest.mark.slow
def test_pettingzoos_tictactoe_trains_with_its_masks():
    agent = small_agent("tictactoe")
    history = agent.fit(tictactoe_v3.raw_env, 128, num_envs=2, verbose=0).history
    assert 3 <= history["episode_length"][-1] <= 5
