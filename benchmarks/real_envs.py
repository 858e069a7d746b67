"""Trains on third-party envs as their users take them, with no setting, and plays the exports.

Usage: python benchmarks/real_envs.py [NAME ...]. Needs minigrid, highway-env and gym-anytrading.
"""

import importlib
import statistics
import sys
import tempfile

import gymnasium

import agents_tk as atk
import exporters

EPISODES = 50


def minigrid():
    wrappers = importlib.import_module("minigrid.wrappers")
    return wrappers.ImgObsWrapper(gymnasium.make("MiniGrid-Empty-Random-6x6-v0"))


# The env, its steps, the seeds, and the least median return, if there is a target.
ROWS = {
    "minigrid": (minigrid, 49_152, 5, 0.9),
    "highway": ("highway_env:highway-fast-v0", 4096, 1, None),
    "trading": ("gym_anytrading:stocks-v0", 49_152, 1, None),
}


def score(env, steps, seed):
    agent = atk.PPO(env, seed=seed)
    agent.fit(env, steps, verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        policy = exporters.load_policy(agent.export(folder))
        return atk.evaluate(policy, env, episodes=EPISODES, seed=1000)["episode_return"]


def main(names):
    missed = False
    for name in names:
        env, steps, seeds, target = ROWS[name]
        scores = [score(env, steps, seed) for seed in range(seeds)]
        median, listed = statistics.median(scores), ", ".join(f"{x:.3f}" for x in scores)
        missed |= target is not None and median < target
        print(f"| {name} | {steps:,} | {median:.3f} | {listed} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main(sys.argv[1:] or ROWS)
