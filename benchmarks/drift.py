"""How often `drift` cries wolf, and how small a shift it finds.

Usage: python benchmarks/drift.py [FIRST_SEED]. Each task is trained with three seeds. Its export
then plays 50 episodes greedily, and 50 by drawing. A shift is added to one element of such a log.
"""

import json
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np

import agents_tk as atk
import exporters
from exporters.formats.decisions import DecisionLog, new_ids
from exporters.formats.statistics import read_statistics

EPISODES, SHIFTS = 50, (1, 2, 3)


def normalized_pendulum():
    return gymnasium.wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1"))


# The agent, the env that is played, the env of training if it is another, and the steps.
TASKS = {
    "PPO, CartPole": (atk.PPO, "CartPole-v1", None, 100_000),
    "DQN, CartPole": (atk.DQN, "CartPole-v1", None, 50_000),
    "PPO, Acrobot": (atk.PPO, "Acrobot-v1", None, 100_000),
    "SAC, Pendulum": (atk.SAC, "Pendulum-v1", None, 15_000),
    "PPO, Pendulum under a normaliser": (atk.PPO, "Pendulum-v1", normalized_pendulum, 100_000),
    "PPO, FrozenLake": (atk.PPO, "FrozenLake-v1", None, 100_000),
    "PPO, Blackjack": (atk.PPO, "Blackjack-v1", None, 50_000),
}


def play(version, name, greedy, seed, path):
    policy, env, log = exporters.load_policy(version), gymnasium.make(name), DecisionLog(path)
    for episode in range(EPISODES):
        (observation, _), rows, done = env.reset(seed=1000 * seed + episode), [], False
        while not done:
            rows.append(observation)
            observation, _, *ends, _ = env.step(policy.act(observation, greedy=greedy)[0])
            done = any(ends)
        batch = tuple(np.array(rows).T) if isinstance(rows[0], tuple) else np.array(rows)
        ids = new_ids(len(rows))
        log.add(ids, ids[:1].repeat(len(ids)), np.ones_like(ids), {"observation": batch}, None)


def moved(version, log):
    return [x.name for x in exporters.find_drift(version, log)[0].moved]


def finds(version, log, generator, size):
    """Whether it names an element that is shifted, up or down, by so many standard deviations."""
    usual = read_statistics(Path(version))
    name = list(usual)[index := generator.integers(len(usual))]
    shift = generator.choice([-size, size]) * usual[name]["deviation"]
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    for line in lines:
        line["observation"][index] += shift
    (shifted := log.with_name("shifted")).write_text("\n".join(map(json.dumps, lines)))
    return name in moved(version, shifted)


def main(first_seed=0):
    print(f"| Task | False alarms, greedy | Drawing | Found: {' | '.join(map(str, SHIFTS))} |")
    generator = np.random.default_rng(first_seed)
    for title, (kind, name, trained_on, steps) in TASKS.items():
        alarms, found = {True: [], False: []}, {size: [] for size in SHIFTS}
        for seed in range(first_seed, first_seed + 3):
            agent = (
                kind(trained_on, seed=seed)
                if trained_on
                else kind.from_preset(name, steps=steps, seed=seed)
            )
            agent.fit(trained_on or name, steps, verbose=0)
            with tempfile.TemporaryDirectory() as folder:
                version = agent.export(folder)
                for greedy in alarms:
                    play(version, name, greedy, seed, log := Path(folder, f"{greedy}.jsonl"))
                    alarms[greedy].append(
                        bool(names := exporters.find_drift(version, log)[0].moved)
                    )
                    if names:
                        print(title, seed, greedy, names, file=sys.stderr)
                    if isinstance(gymnasium.make(name).observation_space, gymnasium.spaces.Box):
                        for size in SHIFTS:
                            found[size].append(finds(version, log, generator, size))
        cells = [f"{sum(x)} of {len(x)}" if x else "" for x in (*alarms.values(), *found.values())]
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
