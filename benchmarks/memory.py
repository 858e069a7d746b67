"""Resident memory over many `act` calls, and over many agents built and dropped. Linux only."""

import gc
import resource
from pathlib import Path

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


def main():
    agent = atk.PPO("CartPole-v1", seed=0)
    print("| Resident MB | After 1/4 | 1/2 | 3/4 | All |\n|---|---|---|---|---|")
    report(
        "100,000 `act` calls, batches of 1 to 64",
        lambda index: agent.act(np.zeros((index % 64 + 1, 4)), greedy=index % 3 > 0),
        100_000,
    )
    report("20 agents that act, and are dropped", build_and_act, 20)
    report("20 agents that train, and are dropped", build_and_fit, 20)


if __name__ == "__main__":
    main()
