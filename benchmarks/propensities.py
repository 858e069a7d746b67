"""Whether `log_probability` matches the frequencies of served draws, for every agent.

Usage: python benchmarks/propensities.py

Each agent trains briefly and is served. It is asked for 20,000 draws at one observation, over
each protocol. The draws are sorted into cells: each choice, each bound, and intervals between the
quantiles of 2,000 other draws. If the chances are true, the mean of `1 / chance` over all draws,
with 0 for those outside a cell, is that cell's size. A policy fails if any cell with 100 draws is
off by over 4.5 standard errors.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

import agents_tk as atk
import exporters
from agents_tk.core.specs import choice_counts
from agents_tk.envs.source import EnvSource

DRAWS, PILOT_DRAWS, BATCH = 20_000, 2000, 1000
FEWEST_IN_A_CELL, LIMIT = 100, 4.5
QUANTILES = np.linspace(0.02, 0.98, 9)
# The agent, its env, its steps, and the simulations of its export.
CASES = [
    ("PPO", "CartPole-v1", 8000, 0),
    ("PPO", "Pendulum-v1", 8000, 0),
    ("IMPALA", "Taxi-v4", 8000, 0),
    ("DQN", "Taxi-v4", 4000, 0),
    ("PQN", "CartPole-v1", 20_000, 0),
    ("SAC", "Pendulum-v1", 3000, 0),
    ("TD3", "Pendulum-v1", 3000, 0),
    ("Dreamer", "CartPole-v1", 3000, 0),
    ("Dreamer", "Pendulum-v1", 3000, 0),
    ("AlphaZero", "tictactoe", 8000, 0),
    ("AlphaZero", "tictactoe", 8000, 16),
    ("Distiller", "CartPole-v1", 8000, 0),
]


class Comparison(NamedTuple):
    cells: int
    covered: float  # The share of the draws that lie in those cells.
    gap: float  # The largest between a cell's frequency and its chance by `log_probability`.
    errors: float  # The most standard errors that a cell is off by.


def draw(policy, observation, state, mask, count):
    """Returns the `[count, elements]` actions at one input, and their log-probabilities."""
    inputs = tf.nest.map_structure(
        lambda x: x if x is None else np.repeat(np.asarray(x)[None], BATCH, 0),
        (observation, state, mask),
    )
    answers = [policy.act_with_info(*inputs, greedy=False) for _ in range(count // BATCH)]
    actions = [np.hstack([x.reshape(BATCH, -1) for x in tf.nest.flatten(a)]) for a, _, _ in answers]
    return np.vstack(actions), np.hstack([info["log_probability"] for *_, info in answers])


def cells_of(values, pilot, low, high, is_whole):
    """Returns the cell of each value of one element, and its size, which is 0 for no cell."""
    inner = pilot[(low < pilot) & (pilot < high)]
    edges = np.quantile(inner, QUANTILES) if inner.size else np.zeros(1)
    edges = np.unique(np.floor(edges) + 0.5 if is_whole else edges)
    places = np.searchsorted(edges, values)
    sizes = np.concatenate([[0], np.diff(edges), [0]])[places]
    on_bound = (values == low) | (values == high)
    return np.where(on_bound, -1 - (values == high), places), np.where(on_bound, 1, sizes)


def compare(spec, actions, log_probabilities, pilot):
    """Sets the frequencies of actions with this spec against the chances that came with them."""
    labels, sizes = [], np.ones(len(actions))
    for leaf in tf.nest.flatten(spec):
        bounds = (np.broadcast_to(x, leaf.shape).ravel() for x in (leaf.minimum, leaf.maximum))
        for low, high in zip(*bounds, strict=True):
            values, others = actions[:, len(labels)], pilot[:, len(labels)]
            cell, size = values, 1
            if not choice_counts(leaf).size:
                cell, size = cells_of(values, others, low, high, leaf.dtype.kind != "f")
            labels.append(cell)
            sizes *= size
    cells = np.unique(np.stack(labels, 1), axis=0, return_inverse=True)[1].ravel()
    rows = []
    for cell in np.flatnonzero(np.bincount(cells, sizes > 0) >= FEWEST_IN_A_CELL):
        inside = cells == cell
        weights = inside * np.exp(-log_probabilities.astype(float)) / sizes[inside][0]
        error = max(weights.std() / np.sqrt(len(weights)), 1e-6)
        frequency, mean = inside.mean(), weights.mean()
        rows.append((frequency, abs(frequency - frequency / mean), abs(mean - 1) / error))
    frequencies, gaps, errors = np.transpose(rows)
    return Comparison(len(rows), frequencies.sum(), gaps.max(), errors.max())


def measure(policy, spec, observation, state=None, mask=None):
    """Draws at one input, and compares. `spec` is that of the actions that the policy gives."""
    pilot, _ = draw(policy, observation, state, mask, PILOT_DRAWS)
    return compare(spec, *draw(policy, observation, state, mask, DRAWS), pilot)


def trained(kind, env, steps):
    if kind == "Distiller":
        agent = atk.Distiller(atk.PPO(env, seed=1), trained("PPO", env, steps))
    else:
        agent = getattr(atk, kind)(env, seed=0)
    agent.fit(env, steps, verbose=0)
    return agent


def first_input(agent, env):
    if env == "tictactoe":
        step = agent.policy.example_step(1)
    else:
        with EnvSource(env) as source:
            step = source.batch(1).reset(0)
    observation, mask = tf.nest.map_structure(
        lambda x: np.asarray(x)[0], (step.observation, step.action_mask)
    )
    return observation, None, mask if agent.spec.action_mask else None


def main():
    print("| Agent | Env | Protocol | Cells | Draws in them | Largest gap | Standard errors |")
    print(f"{'|---' * 7}|")
    worst = 0.0
    for kind, env, steps, simulations in CASES:
        agent, name = trained(kind, env, steps), kind + " with search" * bool(simulations)
        with tempfile.TemporaryDirectory() as scratch:
            agent.export(base := Path(scratch, "policy"), *[simulations] * bool(simulations))
            flags = "--embedded", "--rest-port", "0", "--grpc-port", "0"
            command = sys.executable, "-m", "agents_tk", "serve", base, *flags
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
                try:
                    for _ in range(2):
                        protocol, url = server.stdout.readline().split(": ")
                        policy = exporters.connect_policy(url.strip())
                        found = measure(policy, policy.spec.action, *first_input(agent, env))
                        worst = max(worst, found.errors)
                        figures = f"{found.covered:.1%} | {found.gap:.4f} | {found.errors:.2f}"
                        row = f"| {name} | {env} | {protocol} | {found.cells} | {figures} |"
                        print(row, flush=True)
                finally:
                    server.terminate()
    sys.exit(int(worst > LIMIT))


if __name__ == "__main__":
    main()
