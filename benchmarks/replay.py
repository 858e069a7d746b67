"""How replay scales: an iteration's time as a full buffer grows, and the memory of Atari frames.

Usage: python benchmarks/replay.py [--only time|memory], on an idle machine, with the atari extra.
"""

import argparse
import statistics

import keras
from memory import resident_megabytes

import agents_tk as atk

CAPACITIES = (10_000, 100_000, 1_000_000)
ROUNDS, ITERATION = 9, 64
GAME, FRAMES = "ALE/Pong-v5", 100_000


def full_agent(capacity, prioritized):
    settings = {"hidden_units": (64, 64), "batch_size": 64, "prioritized": prioritized}
    agent = atk.DQN(
        "CartPole-v1", seed=0, replay_capacity=capacity, warmup_steps=capacity, **settings
    )
    agent.fit("CartPole-v1", capacity + ITERATION, epochs=1, verbose=0)
    return agent


def milliseconds(agent):
    history = agent.fit("CartPole-v1", 320 * ITERATION, epochs=20, verbose=0).history
    return 1000 * ITERATION / statistics.median(history["steps_per_second"])


def report_time():
    print(f"| Milliseconds an iteration | {' | '.join(f'{size:,} rows' for size in CAPACITIES)} |")
    print("|---" * (1 + len(CAPACITIES)) + "|")
    for name in ("Uniform", "Prioritised"):
        agents = [full_agent(capacity, name != "Uniform") for capacity in CAPACITIES]
        # In turn, so that a slow spell of the machine falls on all alike.
        rounds = [list(map(milliseconds, agents)) for _ in range(ROUNDS)]
        medians = [f"{statistics.median(times):.2f}" for times in zip(*rounds, strict=True)]
        print(f"| {name} | {' | '.join(medians)} |", flush=True)


def report_memory():
    """Updates are rare, to save time. The first epoch has some, so their memory is in the start."""
    settings = {"batch_size": 32, "warmup_steps": 0, "updates_per_step": 0.002, "hidden_units": ()}
    agent = atk.DQN(GAME, seed=0, replay_capacity=FRAMES, **settings)
    agent.fit(GAME, 1024, epochs=1, verbose=0)
    sizes = {1024: resident_megabytes()}
    record = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: sizes.update({int(logs["env_steps"]): resident_megabytes()})
    )
    agent.fit(GAME, 4 * FRAMES, epochs=4, callbacks=[record], verbose=0)
    print(f"| Steps | {' | '.join(f'{steps:,}' for steps in sizes)} |\n" + "|---" * 6 + "|")
    print(f"| Resident MB | {' | '.join(f'{size:,.0f}' for size in sizes.values())} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["time", "memory"])
    only = parser.parse_args().only
    if only != "time":
        report_memory()
    if only != "memory":
        report_time()


if __name__ == "__main__":
    main()
