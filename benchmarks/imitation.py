"""Cloning, distillation, the curriculum and intrinsic rewards, each scored by its exports.

Usage: python benchmarks/imitation.py [teachers] [curriculum] [maze]
"""

import argparse
import contextlib
import functools
import io
import math
import runpy
import statistics
import tempfile
from pathlib import Path

import gymnasium
from scores import EPISODES, agents_tk

import agents_tk as atk
import exporters

# It pays 1 at the goal, and nothing else.
MAZE = (
    "S....#.......#.",
    "####.#.#####.#.",
    ".....#.#...#...",
    ".#####.#.#.###.",
    ".......#.#.....",
    ".#######.#####.",
    "...#.....#...#.",
    "##.#.#####.#.##",
    "...#.......#..G",
)
MAZE_STEPS, MAZE_LIMIT, WARM_UP = 250_000, 120, 20_480


def score(agent, env):
    make = functools.partial(gymnasium.make, env) if isinstance(env, str) else env
    with tempfile.TemporaryDirectory() as folder:
        policy = exporters.load_policy(agent.export(folder))
        return atk.evaluate(policy, make, episodes=EPISODES, seed=1000)["episode_return"]


def report(title, scores, digits=1):
    listed = ", ".join(f"{value:.{digits}f}" for value in scores)
    print(f"| {title} | {statistics.median(scores):.{digits}f} | {listed} |", flush=True)


def acting_parameters(agent):
    return sum(math.prod(x.shape) for x in agent.policy.actor.trainable_weights)


def teachers():
    for env in ("CartPole-v1", "Pendulum-v1"):
        with tempfile.TemporaryDirectory() as folder:
            export = agents_tk("train", env, "--seed", 0, "--out", folder, "--quiet").strip()
            agents_tk("evaluate", export, "--episodes", 20, "--record", f"{folder}/expert.npz")
            teacher = atk.CheckpointManager(f"{folder}/checkpoints").load_checkpoint()
            report(f"{env}: teacher, of {acting_parameters(teacher):,}", [score(teacher, env)])
            rows = {}
            for seed in range(3):
                own = {"discount": teacher.settings.discount, "critic_warmup_steps": WARM_UP}
                clone = atk.PPO(env, seed=seed, learning_rate=3e-4, **own)
                atk.imitate(clone, f"{folder}/expert.npz", epochs=50, verbose=0)
                rows.setdefault("clone", []).append(score(clone, env))
                clone.fit(env, 2 * WARM_UP, verbose=0)
                rows.setdefault("clone, after PPO", []).append(score(clone, env))
                for name, source in [("the agent", teacher), ("its export", export)]:
                    student = atk.PPO(env, seed=seed, hidden_units=(16, 16))
                    atk.Distiller(student, source).fit(env, 100_000, verbose=0)
                    title = f"student of {acting_parameters(student)}, from {name}"
                    rows.setdefault(title, []).append(score(student, env))
            for title, scores in rows.items():
                report(f"{env}: {title}", scores)


def curriculum():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "curriculum.py"))
    variants, rows = example["VARIANTS"], {}
    for seed in range(3):
        with contextlib.redirect_stdout(io.StringIO()):
            made = example["train"](seed)
        for name, agent in (made.specialists | {"student": made.student}).items():
            scores = [score(agent, env) for env in variants.values()]
            rows.setdefault(name, []).append(statistics.mean(scores))
    for name, scores in rows.items():
        report(f"Curriculum: {name}", scores, 2)


def maze():
    env = atk.envs.TimeLimit(atk.envs.ClipReward(atk.envs.GridWorld(MAZE), 0, 1), MAZE_LIMIT)
    for bonus in (None, "counts", "entropy_reduction"):
        agents = [atk.PPO(env, seed=seed, intrinsic_reward=bonus) for seed in range(5)]
        for half in (1, 2):
            for agent in agents:
                agent.fit(env, MAZE_STEPS, verbose=0)
            # A score is unclipped, so the steps of an episode that never arrives cost 1.2.
            arrives = [score(x, env) > -1 for x in agents]
            report(f"Maze: {bonus}, {half * MAZE_STEPS:,}", arrives, 0)


def main():
    parts = {part.__name__: part for part in (teachers, curriculum, maze)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    print("| Row | Median | Seeds 0, 1, ... |\n|---|---|---|")
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
