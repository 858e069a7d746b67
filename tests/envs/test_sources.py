import sys

import gymnasium
import pytest

import agents_tk as atk
from agents_tk.envs.source import EnvSource
from tests.helpers import small_agent, stub_agent
from tests.toy_envs import Counter, Sabotaged, TensorCounter


@pytest.mark.parametrize(
    ("env", "error", "message"),
    [
        ("Cartpole-v1", ValueError, "Unknown env 'Cartpole-v1'. Did you mean `CartPole-v1`"),
        ("CartPole-v9", ValueError, "Unknown env 'CartPole-v9'"),
        ("Depot-v0", ValueError, "when it is imported, give `package:Depot-v0`"),
        ("", ValueError, "Unknown env ''"),
        ("tests.toy_envs:Countr", ValueError, "has no `Countr`. Did you mean `Counter`"),
        ("tests.toy_envs:UNIT", TypeError, "must be a function or a class"),
        ("envs/mine.py:make", ValueError, "must be `module:factory`"),
        ("no_such_module:make", ImportError, "no_such_module"),
        (42, TypeError, "An env must be a Gymnasium id.* Received: 42"),
        (lambda: None, TypeError, "Received: None"),
    ],
)
def test_what_is_not_an_env_is_named(env, error, message):
    with pytest.raises(error, match=message):
        atk.PPO(env)


@pytest.mark.parametrize(
    ("env", "package", "extra"),
    [("LunarLander-v3", "Box2D", "box2d"), ("Hopper-v5", "mujoco", "mujoco")],
)
def test_a_missing_extra_is_named(monkeypatch, env, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"agents-tk\[{extra}\]"):
        atk.PPO(env)


def test_only_an_id_is_replaced_by_its_twin(capsys):
    assert isinstance(EnvSource("CartPole-v1").env, atk.TensorEnv)
    assert isinstance(EnvSource(lambda: gymnasium.make("CartPole-v1")).env, gymnasium.Env)
    small_agent("CartPole-v1").evaluate("CartPole-v1", episodes=1)
    assert capsys.readouterr().out.count("compiled twin of CartPole-v1") == 1


def test_old_gym_methods_are_refused_with_the_migration_step():
    class NoSeed(Counter):
        def reset(self):
            return super().reset()

    class NoInfo(Counter):
        def reset(self, **options):
            return super().reset()[0]

    with pytest.raises(ValueError, match=r"`reset` must take `seed=None.*old Gym's API"):
        atk.PPO(NoSeed)
    with pytest.raises(ValueError, match=r"must return `\(observation, info\)`.*old Gym's API"):
        atk.PPO(NoInfo)
    env = Sabotaged(Counter(), 1, lambda *results: (*results[:3], {}))
    with pytest.raises(ValueError, match=r"not 4 values.*`done` becomes `terminated`"):
        small_agent(env).fit(env, 1, verbose=0)


def test_an_instance_keeps_its_own_number_of_envs():
    agent, env = small_agent(Counter), Counter()
    with pytest.raises(ValueError, match="pass a function that makes the env"):
        agent.fit(env, 1, num_envs=4)
    with pytest.raises(ValueError, match="`num_envs` is 4, but this instance is 2"):
        agent.fit(gymnasium.vector.SyncVectorEnv([Counter] * 2), 1, num_envs=4)
    with pytest.raises(ValueError, match="returned the same env twice"):
        agent.fit(lambda: env, 1, verbose=0)


def test_only_the_envs_made_here_are_closed():
    made, own = [], Counter()
    agent = stub_agent(own)
    agent.fit(
        lambda: made.append(Counter()) or made[-1], 1, num_envs=3, validation_env=own, verbose=0
    )
    assert [env.closed for env in made] == [True] * 3
    assert not own.closed


def test_only_wrappers_that_change_something_are_listed():
    stacked = EnvSource(atk.envs.FrameStack(TensorCounter(), 2)).wrappers
    assert ([x.name for x in stacked.expected()], stacked.obstacle()) == (["FrameStack"], None)
    assert EnvSource(gymnasium.make("CartPole-v1")).wrappers.wrappers == ()
