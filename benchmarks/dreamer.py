"""Trains Dreamer with its presets, scores each export on Gymnasium's env, and tests its foresight.

Usage: python benchmarks/dreamer.py [ENV ...] [--jobs 2]
"""

import argparse
import concurrent.futures
import json
import statistics
import sys
import tempfile
import time

import keras
import numpy as np
from scores import EPISODES, agents_tk

import agents_tk as atk

TARGETS = {"CartPole-v1": 400, "Pendulum-v1": -250}
SEEDS, AHEAD = 3, 10


def open_loop_errors(agent, episodes):
    """Returns the mean squared errors, in variances, of the model and of repeating what it saw."""
    std = np.concatenate([episode["observations"] for episode in episodes]).std(0)
    errors = []
    for episode in episodes:
        for known in range(5, len(episode["actions"]) - AHEAD, 100):
            seen, true = np.split(episode["observations"][: known + AHEAD], [known])
            actions = episode["actions"][: known + AHEAD - 1]
            guesses = agent.imagine(seen, actions)["observations"], seen[-1]
            errors.append([np.mean(np.square((guess - true) / std)) for guess in guesses])
    return np.mean(errors, axis=0)


def run(env, seed):
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        agents_tk("train", env, "--agent", "dreamer", "--seed", seed, "--out", folder, "--quiet")
        minutes = (time.perf_counter() - started) / 60
        record = "--record", f"{folder}/episodes.npz"
        result = agents_tk("evaluate", folder, "--episodes", EPISODES, "--json", *record)
        agent = keras.saving.load_model(f"{folder}/agent.keras")
        errors = open_loop_errors(agent, atk.load_episodes(record[1])[:20])
    return json.loads(result)["episode_return"], minutes, *errors, agent.env_steps.numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", help=f"any of {', '.join(TARGETS)}")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    options, missed = parser.parse_args(), False
    print("| Env | Steps | Median | Seeds 0, 1, 2 | Minutes | Model's error | Repeating's |")
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        runs = {
            env: [pool.submit(run, env, seed) for seed in range(SEEDS)]
            for env in options.envs or TARGETS
        }
        for env, results in runs.items():
            scores, minutes, model, repeating, steps = np.transpose([x.result() for x in results])
            median = statistics.median(scores)
            missed |= median < TARGETS[env] or (model >= repeating).any()
            lists = [
                ", ".join(f"{x:.{digits}f}" for x in values)
                for values, digits in [(scores, 1), (minutes, 1), (model, 3), (repeating, 3)]
            ]
            print(f"| {env} | {steps[0]:,.0f} | {median:.1f} | {' | '.join(lists)} |", flush=True)
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
