"""Envs so small that the true values and the best policy are known."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import agents_tk as atk
import exporters
from tests.helpers import critic_value, small_agent
from tests.toy_envs import Bandit, Counter, Masked, TensorCounter


def trained_critic(env, **settings):
    settings = {"normalize_rewards": False, "discount": 0.9, "learning_rate": 0.01} | settings
    agent = small_agent(env, update_epochs=10, max_gradient_norm=None, **settings)
    agent.fit(env, 50 * 16 * 4, num_envs=4, verbose=0)
    return functools.partial(critic_value, agent)


def in_every_form(**options):
    make = functools.partial(Counter, **options)
    # The vector env resets on the next step, so its rollouts hold filler rows.
    return [TensorCounter(**options), make, lambda: SyncVectorEnv([make] * 4)]


@pytest.mark.parametrize("env", in_every_form(length=3))
def test_values_are_the_discounted_rewards_to_come(env):
    value = trained_critic(env)
    assert [value([0]), value([1]), value([2])] == pytest.approx([2.71, 1.9, 1], abs=0.05)


@pytest.mark.parametrize(
    "env", in_every_form(length=5, terminate=False, truncate=True, show_time=False)
)
def test_a_time_limit_keeps_the_bootstrap(env):
    assert trained_critic(env)([0]) == pytest.approx(10, abs=0.2)


def test_termination_wins_over_truncation():
    env = TensorCounter(length=1, terminate=True, truncate=True, show_time=False)
    assert trained_critic(env)([0]) == pytest.approx(1, abs=0.05)


def test_the_bootstrap_is_from_the_final_observation_and_not_the_reset_one():
    class Slide(Counter):
        """Episodes are one step. State 0 pays 1 and leads to state 1, which stays and pays 0."""

        def reset(self, **options):
            super().reset(**options)
            self.start = self.np_random.integers(2)
            return np.float32([self.start]), {}

        def step(self, action):
            return np.float32([1]), 1.0 - self.start, False, True, {}

    value = trained_critic(Slide, discount=0.5)
    assert [value([0]), value([1])] == pytest.approx([1, 0], abs=0.05)


def test_reward_scaling_brings_values_to_unit_size_and_leaves_logs_raw():
    def make():
        return Bandit(reward=lambda *_: 500)

    agent = small_agent(make, learning_rate=0.01, update_epochs=10)
    assert agent.fit(make, 4000, verbose=0).history["episode_return"][-1] == 500
    assert critic_value(agent, [0]) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("route", ["info", "observation", "method"])
def test_masks_are_obeyed_in_training_and_in_the_export(route, tmp_path):
    make = functools.partial(Masked, route)
    agent = small_agent(make, learning_rate=0.01, update_epochs=10)
    history = agent.fit(make, 5000, verbose=0).history
    policy = exporters.load_policy(agent.export(tmp_path))
    # Two of the three actions are legal.
    assert max(history["entropy"]) <= np.log(2)
    assert atk.evaluate(policy, make)["episode_return"] == 4
    assert atk.evaluate(policy, make, greedy=False)["episode_return"] > 3


def test_an_uneven_box_is_explored_to_its_peak_and_exported_in_env_units(tmp_path):
    tried = []

    def reward(_, action):
        tried.append(action)
        return -np.sum(np.square((action - [0.1, 40]) / [1, 55]))

    def make():
        return Bandit(
            action_space=spaces.Box(np.float32([0, -5]), np.float32([1, 50])), reward=reward
        )

    agent = atk.PPO(make, seed=0)
    agent.fit(make, 120_000, verbose=0)
    action, _ = exporters.load_policy(agent.export(tmp_path)).act([0.0])
    assert [np.min(tried, axis=0).tolist(), np.max(tried, axis=0).tolist()] == [[0, -5], [1, 50]]
    assert (np.abs(action - [0.1, 40]) < [0.02, 1]).all()


def test_every_head_of_a_hybrid_action_is_learned():
    def make():
        space = spaces.Tuple((spaces.Discrete(4), spaces.Discrete(4), spaces.Box(0, 50, (1,))))
        return Bandit(
            action_space=space,
            reward=lambda _, a: int(a[0] == 1) + int(a[1] == 3) - abs(a[2][0] - 35) / 25,
        )

    agent = small_agent(make, learning_rate=0.003, update_epochs=10)
    agent.fit(make, 12_000, verbose=0)
    first, second, (amount,) = agent.act([0.0])[0]
    assert (first, second, amount) == (1, 3, pytest.approx(35, abs=3))


def test_unequal_masked_choices_are_learned():
    class Dials(Bandit):
        def action_masks(self):
            return np.array([True, True]), np.array([True, True, True, False])

    def make():
        return Dials(
            action_space=spaces.MultiDiscrete([2, 4], start=[5, -1]),
            reward=lambda _, a: a[1] - a[0],
        )

    agent = small_agent(make, learning_rate=0.01, update_epochs=10)
    agent.fit(make, 3000, verbose=0)
    assert agent.act([0.0], action_mask=make().action_masks())[0].tolist() == [5, 1]


def test_the_defaults_solve_cartpole(tmp_path):
    agent = atk.PPO("CartPole-v1", seed=0)
    agent.fit("CartPole-v1", steps=200_000)
    policy = exporters.load_policy(agent.export(tmp_path))
    assert atk.evaluate(policy, lambda: gymnasium.make("CartPole-v1"))["episode_return"] >= 475


def test_the_defaults_learn_with_one_instance():
    env = gymnasium.make("CartPole-v1")
    agent = atk.PPO(env, seed=0)
    agent.fit(env, steps=30_000)
    assert agent.evaluate(env, episodes=5)["episode_return"] > 300


def test_the_defaults_solve_the_grid_world():
    agent = atk.PPO("GridWorld-v0", seed=0)
    agent.fit("GridWorld-v0", steps=100_000)
    assert agent.evaluate("GridWorld-v0", episodes=200)["episode_return"] > 0.85
