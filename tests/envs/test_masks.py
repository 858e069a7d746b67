import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import agents_tk as atk
from agents_tk.envs.source import EnvSource
from tests.helpers import small_agent
from tests.toy_envs import TWO, UNIT, Bandit, Counter, Sabotaged, TensorCounter

UNSORTED = spaces.Dict(move=TWO, attack=TWO)
FIRST, SECOND = np.array([True, False]), np.array([False, True])


def with_mask(action_space, mask):
    env = Bandit(action_space=action_space)
    env.action_masks = mask
    return env


def test_a_nested_mask_reaches_the_heads_that_it_names():
    mask = ({"move": FIRST, "attack": SECOND}, None)
    env = with_mask(spaces.Tuple([UNSORTED, UNIT]), mask)
    agent = small_agent(env)
    assert EnvSource(env).batch(1).reset(0).action_mask.tolist() == [[False, True, True, False]]
    assert agent.act([0.0], action_mask=mask, greedy=False)[0][0] == {"move": 0, "attack": 1}


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (UNSORTED, [True] * 4, "order of a flat `action_mask` is unclear"),
        (spaces.Tuple([UNSORTED]), np.ones(4, bool), "is unclear"),
        (spaces.Dict(move=TWO, aim=spaces.Box(0, 1, (), int)), [True] * 4, "is unclear"),
        (UNSORTED, (FIRST, SECOND), "has the keys .* Received: a tuple of 2"),
        (UNSORTED, {"walk": FIRST, "zap": SECOND}, "Received: the keys \\['walk', 'zap'\\]"),
    ],
)
def test_a_mask_that_could_land_on_the_wrong_head_is_refused(space, mask, message):
    with pytest.raises(ValueError, match=message):
        atk.PPO(with_mask(space, mask))


def test_a_compiled_env_is_held_to_the_same_rule():
    env = TensorCounter()
    env.action_space, env.action_mask = UNSORTED, lambda time: np.ones((len(time), 4), bool)
    with pytest.raises(ValueError, match="is unclear"):
        atk.envs.check_env(env)


@pytest.mark.parametrize("wrap", [lambda make: make(), lambda make: SyncVectorEnv([make])])
def test_a_mask_that_only_step_reports_is_not_ignored(wrap):
    env = wrap(lambda: Sabotaged(Counter(), 1, lambda *r: (*r[:4], {"action_mask": FIRST})))
    with pytest.raises(ValueError, match="`reset` must report one too"):
        small_agent(env).evaluate(env)


def test_a_vector_wrapper_may_supply_the_masks():
    env = gymnasium.vector.VectorWrapper(SyncVectorEnv([Counter] * 2))
    env.action_masks = lambda: np.array([FIRST, SECOND])
    assert EnvSource(env).batch(2).reset(0).action_mask.tolist() == [[True, False], [False, True]]
