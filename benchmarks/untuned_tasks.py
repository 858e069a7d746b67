"""The tasks of `untuned.py`. They were fixed before any was run, so do not move or replace one."""

import importlib
from typing import NamedTuple

import gymnasium
import numpy as np

TUNE, REPORT = "tune", "report"
SEEDS = {"ppo": 3, "dqn": 3, "sac": 3}
EPISODES = 50

# Where a task's best known return is from.
PRESET = "a preset"  # As tuned for that env and budget, at commit 713b0e7.
ZOO = "RL Zoo"  # `benchmark.md` of DLR-RM/rl-baselines3-zoo, on the env's version of that time.
ZOO_LONGER = "RL Zoo, with more steps"
ZOO_SAC = "RL Zoo's SAC"
CEILING = "the most possible"
RULE = "a rule that knows the demand"
EARLIER = "PPO at commit 713b0e7"


class Task(NamedTuple):
    half: str
    agent: str
    env: str
    steps: int
    best: float
    source: str

    @property
    def name(self):
        return self.env.rpartition(":")[2].rpartition("/")[2]


DOOR_KEY, EMPTY_ROOM, CATCH = (f"untuned_tasks:{x}" for x in ("door_key", "empty_room", "Catch"))
INVENTORY = "inventory:Inventory"
TASKS = [
    Task(TUNE, "ppo", "CartPole-v1", 100_000, 500.0, PRESET),
    Task(TUNE, "ppo", "Pendulum-v1", 300_000, -148.5, PRESET),
    Task(TUNE, "ppo", "MountainCar-v0", 1_000_000, -110.4, ZOO),
    Task(TUNE, "ppo", "LunarLander-v3", 1_000_000, 283.1, PRESET),
    Task(TUNE, "ppo", "Hopper-v5", 1_000_000, 3524.9, PRESET),
    Task(TUNE, "ppo", DOOR_KEY, 100_000, 1.0, CEILING),
    Task(TUNE, "ppo", "gymnax/Asterix-MinAtar", 1_000_000, 20.9, PRESET),
    Task(REPORT, "ppo", "Acrobot-v1", 200_000, -73.5, ZOO_LONGER),
    Task(REPORT, "ppo", "MountainCarContinuous-v0", 50_000, 94.7, ZOO_SAC),
    Task(REPORT, "ppo", "LunarLanderContinuous-v3", 500_000, 270.9, ZOO_LONGER),
    Task(REPORT, "ppo", "Walker2d-v5", 1_000_000, 3478.8, ZOO),
    Task(REPORT, "ppo", EMPTY_ROOM, 50_000, 0.971, EARLIER),
    Task(REPORT, "ppo", CATCH, 50_000, 1.0, CEILING),
    Task(REPORT, "ppo", INVENTORY, 200_000, 741.7, RULE),
    Task(TUNE, "dqn", "CartPole-v1", 50_000, 500.0, PRESET),
    Task(TUNE, "dqn", "MountainCar-v0", 120_000, -100.8, ZOO),
    Task(TUNE, "dqn", DOOR_KEY, 100_000, 1.0, CEILING),
    Task(TUNE, "dqn", INVENTORY, 200_000, 741.7, RULE),
    Task(REPORT, "dqn", "Acrobot-v1", 100_000, -76.6, ZOO),
    Task(REPORT, "dqn", "LunarLander-v3", 200_000, 235.9, PRESET),
    Task(REPORT, "dqn", EMPTY_ROOM, 50_000, 0.971, EARLIER),
    Task(REPORT, "dqn", CATCH, 50_000, 1.0, CEILING),
    Task(TUNE, "sac", "Pendulum-v1", 20_000, -137.3, PRESET),
    Task(TUNE, "sac", "MountainCarContinuous-v0", 50_000, 94.7, ZOO),
    Task(TUNE, "sac", "Hopper-v5", 100_000, 2325.5, ZOO_LONGER),
    Task(REPORT, "sac", "InvertedPendulum-v5", 15_000, 1000.0, CEILING),
    Task(REPORT, "sac", "LunarLanderContinuous-v3", 50_000, 260.4, ZOO_LONGER),
    Task(REPORT, "sac", "HalfCheetah-v5", 100_000, 7738.0, PRESET),
]


def _minigrid(name):
    return importlib.import_module("minigrid.wrappers").ImgObsWrapper(gymnasium.make(name))


def door_key():
    return _minigrid("MiniGrid-DoorKey-5x5-v0")


def empty_room():
    return _minigrid("MiniGrid-Empty-Random-6x6-v0")


class Catch(gymnasium.Env):
    """bsuite's Catch, with Gymnasium's interface."""

    observation_space = gymnasium.spaces.Box(0.0, 1.0, (10, 5))
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        catch = importlib.import_module("bsuite.environments.catch")
        self._game = catch.Catch(seed=int(self.np_random.integers(2**31)))
        return np.float32(self._game.reset().observation), {}

    def step(self, action):
        step = self._game.step(int(action))
        return np.float32(step.observation), float(step.reward), step.last(), False, {}
