"""Someone who writes what Stable-Baselines3 or TF-Agents would take is told what we take."""

import re
from types import SimpleNamespace

import pytest

import agents_tk as atk
from agents_tk.core.other_names import with_hints
from tests.helpers import ROOT

ENV, OBSERVATION = "CartPole-v1", [0.0] * 4
ROWS = [
    row
    for page in ("stable-baselines3", "tf-agents")
    for row in re.findall(
        r"^\| ((?:All|PPO|DQN|SAC|TD3)[\w, ]*) \| `(\w+)` \| `(\w+)` \|",
        (ROOT / f"docs/how-to/{page}.md").read_text(),
        re.M,
    )
]


@pytest.fixture(scope="module")
def agent():
    return atk.PPO(ENV, seed=0)


def test_each_name_in_the_manuals_tables_is_answered_with_ours():
    assert len(ROWS) > 40
    for agents, theirs, ours in ROWS:
        for name in agents.replace("All", "PPO, DQN, SAC, TD3").split(", "):
            with pytest.raises(TypeError, match=f"`{theirs}`. Did you mean `{ours}`"):
                getattr(atk, name)(ENV, **{theirs: 1})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: atk.PPO("MlpPolicy", ENV), "The env comes first"),
        (lambda _: atk.PPO("MlpPolicy", env=ENV), "The env comes first"),
        (lambda _: atk.PPO(policy="MlpPolicy", env=ENV), "The env comes first"),
        (lambda _: atk.PPO(SimpleNamespace(step=id, env_method=id)), "`VecEnv`, give the id"),
        (lambda _: atk.PPO(ENV, policy_kwargs={}), "Give `hidden_units`"),
        (lambda _: atk.PPO(ENV, batch_size=64), "`minibatches`. It is the number of"),
        (lambda _: atk.PPO(ENV, verbose=1), "Give `verbose` to `fit`"),
        (lambda _: atk.DQN(ENV, optimizer=None), "`agent.compile`"),
        (lambda x: x.learn(1000), r"To train, call `fit\(env, steps\)`"),
        (lambda x: x.learn(total_timesteps=1000), r"To train, call `fit\(env, steps\)`"),
        (lambda _: atk.DQN(ENV).learn(1000), r"To train, call `fit\(env, steps\)`"),
        (lambda _: atk.LinearBandit(ENV).learn(1000), r"To train, call `fit\(env, steps\)`"),
        (lambda x: x.fit(ENV, total_timesteps=1000), "Did you mean `steps`"),
        (lambda x: x.fit(ENV, 1000, n_envs=4), "Did you mean `num_envs`"),
        (lambda x: x.fit(ENV, 1000, tb_log_name="a"), "TensorBoard"),
        (lambda x: x.act(OBSERVATION, deterministic=True), "Did you mean `greedy`"),
        (lambda x: x.evaluate(ENV, n_eval_episodes=5), "Did you mean `episodes`"),
    ],
)
def test_a_call_in_their_way_says_what_to_write(agent, call, message):
    with pytest.raises(TypeError, match=message):
        call(agent)


def test_an_error_from_inside_a_function_is_left_as_it_is():
    error = TypeError("Its own.")

    @with_hints("Some advice.")
    def fail():
        raise error

    with pytest.raises(TypeError) as raised:
        fail()
    assert raised.value is error
