import math

import pytest
import tensorflow as tf

import agents_tk as atk
import exporters
from tests.helpers import same_weights, small_agent, stub_agent
from tests.toy_envs import Bandit, Counter, TensorCounter


def test_short_episodes_are_not_favoured():
    lengths = iter([1, 99])
    scores = small_agent(Counter).evaluate(lambda: Counter(next(lengths)), episodes=2)
    # Student's t for one degree of freedom is 12.706, and the standard error is 49.
    interval = {"episode_return_low": 50 - 622.6, "episode_return_high": 50 + 622.6}
    assert scores == pytest.approx(
        {"episode_return": 50, "episode_length": 50} | interval, abs=0.01
    )


def test_each_episode_has_its_own_seed_however_many_envs_play():
    def make():
        return Bandit(reward=lambda observation, action: observation[0])

    agent = small_agent(make)
    expected = sum(make().reset(seed=5 + index)[0][0] for index in range(19)) / 19
    for env in (make, make()):
        assert agent.evaluate(env, episodes=19, seed=5)["episode_return"] == pytest.approx(expected)


@pytest.mark.parametrize("env", [Counter(math.inf), TensorCounter(math.inf)])
@pytest.mark.slow
def test_an_endless_env_is_cut_off_with_a_warning(env):
    agent = stub_agent(env)
    with pytest.warns(UserWarning, match="2 of 2 evaluation episodes had not ended after 30 steps"):
        assert agent.evaluate(env, episodes=2, max_episode_steps=30)["episode_length"] == 30
    assert agent.fit(env, 1).history["episode_return"] == [-math.inf]


@pytest.mark.slow
def test_the_cap_applies_by_default():
    env = Counter(math.inf)
    with pytest.warns(UserWarning, match="after 10000 steps"):
        assert small_agent(env).evaluate(env, episodes=1)["episode_length"] == 10_000


@pytest.mark.slow
def test_an_export_scores_as_its_agent_does_and_nothing_is_updated(tmp_path):
    agent = stub_agent("Pendulum-v1", recurrent="gru")
    agent.fit("Pendulum-v1", 512, verbose=0)
    before = agent.get_weights()
    greedy = agent.evaluate("Pendulum-v1", episodes=3)
    assert greedy == atk.evaluate(
        exporters.load_policy(agent.export(tmp_path)), "Pendulum-v1", episodes=3
    )
    assert greedy != agent.evaluate("Pendulum-v1", episodes=3, greedy=False)
    assert same_weights(before, agent.get_weights())


def test_many_evaluations_bring_no_warning_of_retracing(monkeypatch):
    warnings = []
    monkeypatch.setattr(tf.get_logger(), "warning", lambda text, *_, **__: warnings.append(text))
    agent = small_agent(TensorCounter)
    for _ in range(6):
        agent.evaluate(TensorCounter(), episodes=1)
    assert warnings == []
