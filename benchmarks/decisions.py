"""The inventory example, false winners of `compare`, the cost of figures, and stacked frames.

python benchmarks/decisions.py inventory | winners | figures | frames
"""

import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np

import agents_tk as atk
from agents_tk.envs.registry import find_factory

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import inventory

TRIALS, PAIRS = 200, 30


def against_rules():
    """Default PPO for the command's default steps. Its export plays 100 episodes."""
    for seed in range(3):
        (agent := atk.PPO(inventory.Inventory, seed=seed)).fit(
            inventory.Inventory, 200_000, verbose=0
        )
        with tempfile.TemporaryDirectory() as base:
            rules = {"base_stock": inventory.base_stock, "forecast": inventory.forecast}
            print(atk.compare({f"seed {seed}": agent.export(base)} | rules, inventory.Inventory))


def false_winners():
    """Two copies of the base-stock rule, each of which forgets a fifth of its orders."""

    def forgetful(*seed):
        generator = np.random.default_rng(seed)
        return lambda observation: inventory.base_stock(observation) * (generator.random(3) > 0.2)

    winners = [
        atk.compare(
            {"a": forgetful(trial, 1), "b": forgetful(trial, 2)},
            inventory.Inventory,
            env_options={"weeks": 1},
            seed=1000 * trial,
        ).winner
        for trial in range(TRIALS)
    ]
    print(f"A winner in {TRIALS - winners.count(None)} of {TRIALS} trials")


class Reporting(gymnasium.Wrapper):
    """CartPole is about the quickest env there is, so figures weigh most beside it."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1", disable_env_checker=True))

    def step(self, action):
        *result, _ = self.env.step(action)
        return *result, {"stockouts": 1, "stock": result[0][0], "fill_rate": 0.5}


def cost_of_figures():
    """Two agents take turns at the same work, one with three keys. Gives the median ratio."""
    keys = {"stockouts": "sum", "stock": "mean", "fill_rate": "last"}
    vector = lambda: gymnasium.vector.SyncVectorEnv([Reporting] * 16)  # noqa: E731
    cases = {
        "CartPole, 16 envs": (Reporting, 16, 8192),
        "CartPole, 1 env": (Reporting, 1, 2048),
        "CartPole, vector env": (vector, 16, 8192),
        "Inventory, 16 envs": (inventory.Inventory, 16, 4096),
    }
    for (name, (env, count, steps)), method in itertools.product(cases.items(), ("fit", "collect")):
        agents, ratios = [atk.PPO(env, seed=0) for _ in range(2)], []
        options = {"epochs": 1, "verbose": 0} if method == "fit" else {}
        for pair in range(PAIRS + 1):
            seconds = {}
            for side in (0, 1) if pair % 2 else (1, 0):
                play, started = getattr(agents[side], method), time.perf_counter()
                play(env, steps, num_envs=count, info_keys=keys if side else None, **options)
                seconds[side] = time.perf_counter() - started
            ratios.append(seconds[0] / seconds[1])
        print(f"{name}, {method}: {1 - statistics.median(ratios[1:]):.1%} slower", flush=True)


def stacked_frames():
    """Default settings. The export plays 20 greedy episodes of Gymnasium's env."""
    name = "CartPoleNoVelocity-v1"
    for (kind, steps), frames in itertools.product(
        {atk.PPO: 200_000, atk.DQN: 100_000}.items(), (1, 4)
    ):
        scores = []
        for seed in range(3):
            (agent := kind(name, seed=seed, frame_stack=frames)).fit(name, steps, verbose=0)
            with tempfile.TemporaryDirectory() as base:
                scores.append(
                    atk.evaluate(agent.export(base), find_factory(name, use_twin=False))[
                        "episode_return"
                    ]
                )
        print(f"{kind.__name__}, frame_stack={frames}: {scores}", flush=True)


if __name__ == "__main__":
    parts = {"inventory": against_rules, "winners": false_winners, "figures": cost_of_figures}
    (parts | {"frames": stacked_frames})[sys.argv[1]]()
