"""Whatever the units of observations and rewards, every agent learns the same task."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import agents_tk as atk
from agents_tk.core.types import TimeStep
from tests.contract.conftest import Kit, kits
from tests.helpers import reused_agent
from tests.toy_envs import Bandit

pytestmark = pytest.mark.slow

# IMPALA scales with the code of PPO, and TD3 with that of SAC.
each_way = kits("PPO", "DQN", "PQN", "SAC")

STEPS = 2560
CUES = np.array([-0.9, -0.6, 0.6, 0.9])


class Guess(gymnasium.Env):
    """Pays up to 1 for the sign of a cue, or for half of it. A second element never changes.

    Both the cue and the pay are given as `size * (x + shift)`. The first step may pay a `glitch`.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, kit, cue=(1, 0), pay=(1, 0), glitch=None):
        self.action_space, self.cue, self.pay, self.glitch = kit.action_space, cue, pay, glitch

    def show(self, x, gravity=9.81):
        return np.float32([self.cue[0] * (x + self.cue[1]), gravity])

    def merit(self, x, action):
        is_discrete = isinstance(self.action_space, spaces.Discrete)
        return float(action == (x > 0)) if is_discrete else 1 - abs(float(action[0]) - x / 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1)
        return self.show(self.x), {}

    def step(self, action):
        reward = self.glitch or self.pay[0] * (self.merit(self.x, action) + self.pay[1])
        self.glitch = None
        return self.show(self.x), reward, True, False, {}


def learned(kit, **units):
    """Returns the worst merit of the trained agent's actions, also with gravity 0.1% lower."""
    env = Guess(kit, **units)
    spec = atk.EnvSpec.from_spaces(env.observation_space, env.action_space)
    agent = kit.learner(spec, make=reused_agent, normalize_rewards=True, learning_rate=0.01)
    if kit.kind == "SAC":
        agent.set_parameter("temperature", 1e-3 * env.pay[0])
    agent.fit(lambda: Guess(kit, **units), STEPS, num_envs=4, epochs=1, verbose=0)
    actions = agent.act([env.show(x) for x in CUES])[0]
    np.testing.assert_array_equal(agent.act([env.show(x, 9.8) for x in CUES])[0], actions)
    return min(map(env.merit, CUES, actions))


@pytest.mark.parametrize(("cue", "pay"), [((1e-6, 0), (1e6, 1e3)), ((1e6, 1e4), (1e-6, 0))])
@each_way
def test_learning_is_the_same_over_twelve_orders_of_magnitude(kit, cue, pay):
    assert learned(kit, cue=cue, pay=pay) > 0.8


@pytest.mark.parametrize("kind", ["PPO", "DQN"])
def test_a_grid_of_small_codes_is_learned(kind):
    class Corner(Bandit):
        def reset(self, **options):
            super().reset(**options)
            self.shown = grids[self.np_random.integers(2)]
            return self.shown, {}

    def make():
        space = spaces.Box(0, 255, (5, 5, 3), np.uint8)
        return Corner(space, reward=lambda grid, action: action == grid[3, 3, 0])

    grids = np.zeros((2, 5, 5, 3), np.uint8)
    grids[0, 1, 1, 0] = grids[1, 3, 3, 0] = 1
    agent = Kit(kind).learner(make, learning_rate=1e-3)
    agent.fit(make, 512, num_envs=4, epochs=1, verbose=0)
    logits = agent.policy.scores(agent.policy.features(TimeStep(grids, (), None), ())[0]).numpy()
    assert min(logits[0, 0] - logits[0, 1], logits[1, 1] - logits[1, 0]) > 0.5


@each_way
def test_a_huge_reward_in_each_env_does_not_stop_learning(kit):
    assert learned(kit, glitch=1e9) > 0.8
