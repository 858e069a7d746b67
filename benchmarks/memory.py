"""Resident memory over long runs, many `act` calls, and many agents. Linux only."""

import argparse
import functools
import gc
import resource
import time
from pathlib import Path

import gymnasium
import keras
import numpy as np

import agents_tk as atk


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def report(title, work, count):
    sizes = []
    for index in range(count):
        work(index)
        if (index + 1) % (count // 4) == 0:
            sizes.append(f"{resident_megabytes():.0f}")
    print(f"| {title} | {' | '.join(sizes)} |", flush=True)


def build_and_act(seed):
    atk.PPO("CartPole-v1", seed=seed).act(np.zeros(4))


def build_and_fit(seed):
    atk.PPO("CartPole-v1", seed=seed).fit("CartPole-v1", steps=1, verbose=0)


def report_training(title, agent, env, minutes):
    """One call of `fit`, which a callback ends. The clock starts after compiling."""
    sizes, first_call = [], functools.cache(time.monotonic)

    def watch(batch, logs):
        if time.monotonic() - first_call() >= 15 * minutes * (len(sizes) + 1):
            sizes.append(f"{resident_megabytes():.0f}")
            agent.stop_training = len(sizes) == 4

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=watch)
    agent.fit(env, 10**12, callbacks=[callback], verbose=0)
    print(f"| {minutes:g} minutes of {title} | {' | '.join(sizes)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["compiled", "python", "agents"])
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()
    print("| Resident MB | After 1/4 | 1/2 | 3/4 | All |\n|---|---|---|---|---|")
    agent = atk.PPO("CartPole-v1", seed=0)
    if options.part == "compiled":
        return report_training("PPO, compiled env", agent, "CartPole-v1", options.minutes)
    if options.part == "python":
        env = functools.partial(gymnasium.make, "CartPole-v1")
        return report_training("DQN, Python envs", atk.DQN(env, seed=0), env, options.minutes)
    report(
        "100,000 `act` calls, batches of 1 to 64",
        lambda index: agent.act(np.zeros((index % 64 + 1, 4)), greedy=index % 3 > 0),
        100_000,
    )
    report("20 agents that act, and are dropped", build_and_act, 20)
    report("20 agents that train, and are dropped", build_and_fit, 20)


if __name__ == "__main__":
    main()
