"""Trains on JAX envs with the presets, and plays each export in the library's own env, under JAX.

Usage: python benchmarks/jax_scores.py [ROW ...] [--jobs 2]. Needs the libraries' extras.
"""

import argparse
import concurrent.futures
import statistics
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from scores import agents_tk, python

import exporters

SEEDS, EPISODES, GAMES = 3, 100, 1000
# The agent or a script, the env and the target. Snake's is a multiple of random play, and a game's
# is a win rate.
ROWS = {
    "ppo-breakout": ("ppo", "gymnax/Breakout-MinAtar", 28),
    "ppo-asterix": ("ppo", "gymnax/Asterix-MinAtar", 15),
    "ppo-hopper": ("ppo", "brax/hopper", 1500),
    "ppo-snake": ("ppo", "jumanji/Snake-v1", 10),
    "ppo-snake-centered": ("snake.py", "jumanji/Snake-v1", 10),
    "alphazero-othello": ("alphazero", "pgx/othello", 0.95),
    "pqn-breakout": ("pqn", "gymnax/Breakout-MinAtar", 28),
    "pqn-asterix": ("pqn", "gymnax/Asterix-MinAtar", 15),
}


def keys(number, count=EPISODES):
    return jax.random.split(jax.random.PRNGKey(number), count)


def compiled(function):
    return jax.jit(jax.vmap(function))


def at_random(mask, generator):
    return np.argmax(np.asarray(mask) * (1 + generator.random(mask.shape)), 1)


def mean_return(steps):
    """Takes each step's rewards and ends, and counts the first episode of each env."""
    total, playing = 0.0, True
    for reward, has_ended in steps:
        total += np.where(playing, reward, 0)
        if not np.any(playing := playing & ~np.asarray(has_ended, bool)):
            return total.mean()


def gymnax_steps(name, policy):
    import gymnax

    env, _ = gymnax.make(name)
    (observation, state), step = compiled(env.reset)(keys(0)), compiled(env.step)
    for number in range(1, sys.maxsize):
        action = policy.act(np.asarray(observation))[0]
        observation, state, reward, terminated, truncated, _ = step(keys(number), state, action)
        yield reward, terminated | truncated


def brax_steps(name, policy):
    from brax import envs

    env = envs.create(name)
    state, step = compiled(env.reset)(keys(0)), compiled(env.step)
    while True:
        state = step(state, policy.act(np.asarray(state.obs))[0])
        yield state.reward, state.done


def jumanji_steps(name, policy):
    """With no policy, it plays random legal moves."""
    import jumanji

    env, generator = jumanji.make(name), np.random.default_rng(0)
    (state, timestep), step = compiled(env.reset)(keys(0)), compiled(env.step)
    while True:
        seen = jax.device_get(timestep.observation._asdict())
        mask = seen["action_mask"] = seen["action_mask"] | ~seen["action_mask"].any(1)[:, None]
        state, timestep = step(state, policy.act(seen)[0] if policy else at_random(mask, generator))
        yield timestep.reward, timestep.last()


def pgx_steps(name, policy):
    """The policy is player 0, who starts half of the games. A win counts as 1, and all else 0."""
    import pgx

    env, generator = pgx.make(name), np.random.default_rng(0)
    state, step = compiled(env.init)(keys(0, GAMES)), compiled(env.step)
    while True:
        mask = np.asarray(state.legal_action_mask)
        ours = policy.act(np.asarray(state.observation), action_mask=mask)[0]
        state = step(state, np.where(state.current_player == 0, ours, at_random(mask, generator)))
        yield state.rewards[:, 0] > 0, state.terminated


PLAYERS = {"gymnax": gymnax_steps, "brax": brax_steps, "jumanji": jumanji_steps, "pgx": pgx_steps}


def score(agent, env, seed):
    """Also returns the minutes that the command has taken."""
    library, name = env.split("/")
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        if agent.endswith(".py"):
            path = python(Path(__file__).with_name(agent), seed, folder)
        else:
            flags = "--agent", agent, "--seed", seed, "--out", folder, "--quiet"
            path = agents_tk("train", env, *flags)
        minutes = (time.perf_counter() - started) / 60
        return mean_return(PLAYERS[library](name, exporters.load_policy(path.strip()))), minutes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {', '.join(unknown)}")
    missed = False
    print("| Row | Median | Target | Seeds 0, 1, ... | Minutes |\n|---|---|---|---|---|")
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        runs = {
            name: [pool.submit(score, *ROWS[name][:2], seed) for seed in range(SEEDS)]
            for name in options.rows or ROWS
        }
        for name, started in runs.items():
            scores, minutes = zip(*(run.result() for run in started), strict=True)
            _, env, target = ROWS[name]
            if env.startswith("jumanji/"):
                target *= mean_return(jumanji_steps(env.split("/")[1], None))
            missed |= (median := statistics.median(scores)) < target
            listed = ", ".join(f"{value:.4g}" for value in scores)
            cells = name, f"{median:.4g}", f"{target:.4g}", listed, f"{np.median(minutes):.1f}"
            print(f"| {' | '.join(cells)} |", flush=True)
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
