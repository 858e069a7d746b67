"""Seconds from the start of a process to a PPO policy that scores 475 on CartPole."""

import argparse
import math
import statistics
import time

from contest import CONTENDERS, Worker

TARGET = 475
STEPS_BETWEEN_SCORES = 2048
MOST_STEPS = 204_800
# Not agents-tk on Python envs, whose episodes would restart after each score.
RACERS = ("compiled", "no-xla", "rejax", "sbx", "sb3", "tf-agents")


def race(contender, seed):
    """Returns the seconds and the steps that it takes. The clock stops while it is scored."""
    with Worker(contender, "first-policy", seed) as worker:
        scoring = 0.0
        for steps in range(STEPS_BETWEEN_SCORES, MOST_STEPS + 1, STEPS_BETWEEN_SCORES):
            worker.ask(STEPS_BETWEEN_SCORES)
            trained = time.perf_counter()
            if worker.ask("score")["score"] >= TARGET:
                return trained - worker.started - scoring, steps
            scoring += time.perf_counter() - trained
    return math.inf, math.inf


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RACERS, default=RACERS)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    runs = {key: [] for key in options.only}
    for seed in range(options.seeds):
        for key, results in runs.items():
            results.append(race(CONTENDERS[key], seed))
    print("| Toolkit | Median | Seeds 0, 1, ... | Median steps |\n|---|---|---|---|")
    for key, results in runs.items():
        seconds, steps = zip(*results, strict=True)
        listed = ", ".join(f"{value:.1f}" for value in seconds)
        median, median_steps = statistics.median(seconds), statistics.median(steps)
        print(f"| {CONTENDERS[key].title} | {median:.1f} s | {listed} | {median_steps:,.0f} |")


if __name__ == "__main__":
    main()
