"""Trains with the presets, and scores each exported policy on Gymnasium's own env.

Usage: python benchmarks/scores.py [ROW ...] [--jobs 2]. Needs the box2d and mujoco extras.
"""

import argparse
import concurrent.futures
import json
import statistics
import subprocess
import sys
import tempfile
from typing import NamedTuple

EPISODES = 50


class Row(NamedTuple):
    env: str
    target: float
    seeds: int = 5
    flags: tuple[str, ...] = ()


ROWS = {
    "cartpole": Row("CartPole-v1", 490),
    "cartpole-untuned": Row("CartPole-v1", 475, flags=("--no-preset", "--steps", "200000")),
    "acrobot": Row("Acrobot-v1", -85),
    "pendulum": Row("Pendulum-v1", -200),
    "lunar-lander": Row("LunarLander-v3", 220),
    "taxi": Row("Taxi-v4", 5),
    "cartpole-no-velocity": Row("CartPoleNoVelocity-v1", 450),
    "hopper": Row("Hopper-v5", 2200, seeds=3),
}


def agents_tk(*arguments):
    command = [sys.executable, "-m", "agents_tk", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def score(row, seed):
    with tempfile.TemporaryDirectory() as folder:
        policy = agents_tk("train", row.env, "--seed", seed, "--out", folder, "--quiet", *row.flags)
        result = agents_tk("evaluate", policy.strip(), "--episodes", EPISODES, "--json")
    return json.loads(result)["episode_return"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; the default is all")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    options = parser.parse_args()
    rows = {name: ROWS[name] for name in options.rows or ROWS}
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
            missed |= median < row.target
            listed = ", ".join(f"{value:.1f}" for value in scores)
            print(f"| {name} | {median:.1f} | {row.target} | {listed} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
