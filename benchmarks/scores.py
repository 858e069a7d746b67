"""Trains with the presets, and scores each exported policy on Gymnasium's own env.

Usage: python benchmarks/scores.py [ROW ...] [--jobs 2]. Needs the box2d and mujoco extras.
"""

import argparse
import concurrent.futures
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import NamedTuple

EPISODES = 50


class Row(NamedTuple):
    agent: str
    env: str
    target: float
    seeds: int = 5
    flags: tuple[str, ...] = ()
    judged: Callable[[list[float]], float] = statistics.median


def untuned(steps):
    return "--no-preset", "--steps", steps


ROWS = {
    "ppo-cartpole-untuned": Row("ppo", "CartPole-v1", 475, 10, untuned("1e5"), min),
    "ppo-acrobot": Row("ppo", "Acrobot-v1", -85),
    "ppo-pendulum": Row("ppo", "Pendulum-v1", -200),
    "ppo-lunar-lander": Row("ppo", "LunarLander-v3", 220),
    "ppo-taxi": Row("ppo", "Taxi-v4", 5),
    "ppo-cartpole-no-velocity": Row("ppo", "CartPoleNoVelocity-v1", 450),
    "ppo-hopper": Row("ppo", "Hopper-v5", 2200, seeds=3),
    "dqn-cartpole-short": Row("dqn", "CartPole-v1", 475, 10, untuned("5e4")),
    "dqn-cartpole-untuned": Row("dqn", "CartPole-v1", 475, 10, untuned("1e5"), min),
    "dqn-acrobot": Row("dqn", "Acrobot-v1", -90),
    "dqn-mountain-car": Row("dqn", "MountainCar-v0", -120),
    "dqn-lunar-lander": Row("dqn", "LunarLander-v3", 150),
    "pqn-cartpole": Row("pqn", "CartPole-v1", 475),
    "sac-pendulum": Row("sac", "Pendulum-v1", -180),
    "sac-mountain-car": Row("sac", "MountainCarContinuous-v0", 88, flags=untuned("5e4")),
    "td3-pendulum": Row("td3", "Pendulum-v1", -180),
}


def agents_tk(*arguments, threads=1):
    return python("-m", "agents_tk", *arguments, threads=threads)


def python(*arguments, threads=1):
    command = [sys.executable, *map(str, arguments)]
    # The runs share the cores, so more threads would only be in each other's way.
    env = {**os.environ, "TF_NUM_INTRAOP_THREADS": str(threads)}
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=env).stdout


def score(row, seed):
    with tempfile.TemporaryDirectory() as folder:
        flags = "--agent", row.agent, "--seed", seed, "--out", folder, "--quiet", *row.flags
        policy = agents_tk("train", row.env, *flags)
        result = agents_tk("evaluate", policy.strip(), "--episodes", EPISODES, "--json")
    return json.loads(result)["episode_return"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"how any of these begin: {', '.join(ROWS)}")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    options = parser.parse_args()
    rows = {name: row for name, row in ROWS.items() if name.startswith(tuple(options.rows or ROWS))}
    if not rows:
        parser.error(f"no row begins with any of {options.rows}")
    missed = False
    print("| Row | Median | Target | Seeds 0, 1, ... |\n|---|---|---|---|")
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        runs = {
            name: [pool.submit(score, row, seed) for seed in range(row.seeds)]
            for name, row in rows.items()
        }
        for name, row in rows.items():
            scores = [run.result() for run in runs[name]]
            median = statistics.median(scores)
            missed |= row.judged(scores) < row.target
            listed = ", ".join(f"{value:.1f}" for value in scores)
            print(f"| {name} | {median:.1f} | {row.target} | {listed} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
