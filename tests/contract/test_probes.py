"""Envs so small that the true values and the best policy are known."""

import functools

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import agents_tk as atk
from tests.contract.conftest import KINDS, kits
from tests.helpers import reused_agent, small_agent, value_of
from tests.toy_envs import UNIT, Bandit, Counter, TensorCounter

# A compiled env gives the same rows as any other, so one agent of each base class meets it.
in_each_form = pytest.mark.parametrize(
    ("kit", "form"),
    [
        ("DQN", "vector"),
        *[pytest.param(kind, "vector", marks=pytest.mark.slow) for kind in KINDS if kind != "DQN"],
        *[pytest.param(kind, "compiled", marks=pytest.mark.slow) for kind in ("PPO", "DQN")],
    ],
    indirect=["kit"],
)


def learned_values(kit, env, **hot_settings):
    spec = atk.EnvSpec.from_spaces(Counter.observation_space, kit.action_space)
    make = small_agent if isinstance(env, TensorCounter) else reused_agent
    agent = kit.learner(spec, make=make, discount=0.9, reward_clip=9)
    agent.set_parameters(hot_settings)
    history = agent.fit(env, 3200, num_envs=4, verbose=0).history
    return functools.partial(value_of, agent), history


def counter(kit, form, **options):
    make = functools.partial(Counter, action_space=kit.action_space, **options)
    if form == "compiled":
        return TensorCounter(action_space=kit.action_space, **options)
    # The vector env resets on the next step, so its rollouts hold padding rows.
    return make if form == "python" else lambda: SyncVectorEnv([make] * 4)


@in_each_form
def test_values_are_the_discounted_rewards_to_come(kit, form):
    value, history = learned_values(kit, counter(kit, form, length=3))
    assert [value([0]), value([1]), value([2])] == pytest.approx([2.71, 1.9, 1], abs=0.06)
    assert set(history["episode_return"] + history["episode_length"]) == {3}


@in_each_form
@pytest.mark.slow
def test_a_time_limit_keeps_the_bootstrap(kit, form):
    env = counter(kit, form, length=5, terminate=False, truncate=True, show_time=False)
    assert learned_values(kit, env)[0]([0]) == pytest.approx(10, abs=0.2)


@pytest.mark.slow
def test_how_an_episode_ends_decides_the_bootstrap_and_clipping_leaves_logs_raw(kit):
    class Slide(Counter):
        """Each episode is truncated after one step, from a random state.

        State 0 pays 1 and also terminates. State 1 pays 1 and leads to 2, which stays and pays 0.
        """

        def reset(self, **options):
            super().reset(**options)
            self.start = self.np_random.integers(3)
            return np.float32([self.start]), {}

        def step(self, action):
            ends = self.start == 0
            return np.float32([0 if ends else 2]), float(self.start < 2), ends, True, {}

    env = functools.partial(Slide, action_space=kit.action_space)
    value, history = learned_values(kit, env, discount=0.5, reward_clip=0.5)
    # Were it to win, truncation would make state 0 worth 1.
    assert value([0]) == pytest.approx(0.5, abs=0.03)
    # A bootstrap from the observation after the reset would add 0.25 to each.
    assert [value([1]), value([2])] == pytest.approx([0.5, 0], abs=0.05)
    assert history["episode_return"][-1] == pytest.approx(2 / 3, abs=0.15)


# For the others, test_scales.py and test_export.py have such a task.
@kits(slow=["TD3"])
def test_the_best_action_depends_on_the_observation(kit):
    def make():
        return Bandit(UNIT, UNIT, lambda observation, action: -abs(action - observation / 2)[0])

    agent = kit.learner(make, hidden_units=(32, 32))
    agent.fit(make, 4000, num_envs=4, verbose=0)
    assert agent.act([[-0.8], [0.8]])[0].ravel() == pytest.approx([-0.4, 0.4], abs=0.1)
