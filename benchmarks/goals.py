"""Trains with and without `hindsight`, and gives how often each export reaches its goal.

Usage: python benchmarks/goals.py [NAME ...]. `fetch` needs gymnasium-robotics and the mujoco extra.
"""

import json
import sys
import tempfile

from scores import agents_tk

EPISODES, SEEDS = 100, 3
ROWS = {
    "bits": ("dqn", "examples.bit_flipping:BitFlipping", 200_000),
    "fetch": ("sac", "gymnasium_robotics:FetchReach-v4", 20_000),
}


def success_rate(agent, env, steps, seed, flag):
    with tempfile.TemporaryDirectory() as folder:
        flags = "--agent", agent, "--steps", steps, "--seed", seed, flag
        policy = agents_tk("train", env, *flags, "--out", folder, "--quiet").split()[-1]
        result = agents_tk("evaluate", policy, "--env", env, "--episodes", EPISODES, "--json")
    return json.loads(result.splitlines()[-1])["success_rate"]


def main(names):
    for name in names:
        for flag in ("--hindsight", "--no-hindsight"):
            rates = [success_rate(*ROWS[name], seed, flag) for seed in range(SEEDS)]
            print(f"| {name} | {flag} | {', '.join(f'{x:.0%}' for x in rates)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ROWS)
