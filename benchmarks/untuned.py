"""Trains with no setting and no preset, and scores each export from random (0) to tuned (1).

Usage: python benchmarks/untuned.py FOLDER [--half tune] [--agent ppo] [--jobs 2]
Each run's result is kept in FOLDER, so the same command goes on after a break. Needs the box2d,
gymnax and mujoco extras, minigrid and bsuite.
"""

import argparse
import concurrent.futures
import json
import os
import queue
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from peers import peer_python
from untuned_tasks import EPISODES, REPORT, SEEDS, TASKS, TUNE

from exporters.formats.staging import replacing

HERE = Path(__file__).resolve().parent
OURS, PEER, RANDOM = "agents-tk", "stable-baselines3", "random"
RESAMPLES = 10_000


def run(core, *command):
    """Returns the output and the seconds of a whole process, which has one core to itself."""
    paths = [HERE, HERE.parent / "examples", *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1"}
    command, start = ["taskset", "-c", *map(str, (core, *command))], time.perf_counter()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=env).stdout
    return output.strip().splitlines()[-1], time.perf_counter() - start


def play(core, who, task, seed):
    ours = sys.executable, "-m", "agents_tk"
    with tempfile.TemporaryDirectory() as folder:
        if who == PEER:
            peer = peer_python(PEER), HERE / "untuned_peer.py", task.agent, task.env, folder
            seconds = run(core, *peer, "--steps", task.steps, "--seed", seed)[1]
            return {"return": float(run(core, *peer)[0]), "seconds": seconds}
        policy, seconds = RANDOM, 0.0
        if who == OURS:
            flags = "--agent", task.agent, "--steps", task.steps, "--seed", seed, "--out", folder
            policy, seconds = run(core, *ours, "train", task.env, *flags, "--no-preset", "--quiet")
        flags = "--env", task.env, "--episodes", EPISODES, "--json"
        scores = json.loads(run(core, *ours, "evaluate", policy, *flags)[0])
        return {"return": scores["episode_return"], "seconds": seconds}


def result_file(folder, who, task, seed):
    return folder / f"{who}-{task.agent}-{task.name}-{seed}.json"


def seeds_of(who, task):
    if who == PEER and task.half != REPORT:
        return []
    return range(1 if who == RANDOM else SEEDS[task.agent])


def play_missing(folder, tasks, jobs):
    cores = queue.Queue()
    for core in sorted(os.sched_getaffinity(0))[:jobs]:
        cores.put(core)

    def keep(who, task, seed):
        try:
            result = play(core := cores.get(), who, task, seed)
        finally:
            cores.put(core)
        with replacing(path := result_file(folder, who, task, seed)) as scratch:
            scratch.write_text(json.dumps(result))
        print(path.stem, result, file=sys.stderr, flush=True)

    runs = [(x, task, s) for task in tasks for x in (RANDOM, OURS, PEER) for s in seeds_of(x, task)]
    missing = [x for x in runs if not result_file(folder, *x).exists()]
    if any(who == PEER for who, *_ in missing):
        peer_python(PEER)
    with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        # By seed, so that a slow spell of the machine falls on both toolkits.
        for future in [pool.submit(keep, *x) for x in sorted(missing, key=lambda x: x[2])]:
            future.result()


def interquartile_mean(scores):
    """The mean of the middle half, over the last axis."""
    cut = (count := scores.shape[-1]) // 4
    return np.sort(scores)[..., cut : count - cut].mean(-1)


def summary(scores):
    """Takes `[tasks, seeds]`. Each task's seeds are drawn again (Agarwal et al. 2021)."""
    draws = np.random.default_rng(0).integers(scores.shape[1], size=(RESAMPLES, *scores.shape))
    means = interquartile_mean(np.take_along_axis(scores[None], draws, 2).reshape(RESAMPLES, -1))
    low, high = np.percentile(means, [2.5, 97.5])
    return f"{interquartile_mean(scores.ravel()):.2f} ({low:.2f} to {high:.2f})"


def report(folder, tasks):
    def read(who, key):
        files = [[result_file(folder, who, x, s) for s in seeds_of(who, x)] for x in tasks]
        return np.array([[json.loads(x.read_text())[key] for x in row] for row in files])

    floor, best = read(RANDOM, "return"), np.array([[task.best] for task in tasks])
    toolkits = [who for who in (OURS, PEER) if seeds_of(who, tasks[0])]
    scores = {who: (read(who, "return") - floor) / (best - floor) for who in toolkits}
    seconds = {who: read(who, "seconds").mean(1) for who in toolkits}
    print(f"\n{tasks[0].agent}, the half to {tasks[0].half}: {', then '.join(toolkits)}")
    for row, task in enumerate(tasks):
        cells = [
            task.name,
            f"{task.steps:,}",
            f"{floor[row, 0]:g}",
            f"{task.best:g}, {task.source}",
        ]
        for who in toolkits:
            each = ", ".join(f"{x:.2f}" for x in scores[who][row])
            cells += [f"{scores[who][row].mean():.2f} ({each})", f"{seconds[who][row]:.0f} s"]
        print("|", " | ".join(cells), "|")
    for who in toolkits:
        print(f"{who}: {summary(scores[who])}, in {seconds[who].sum():.0f} s a seed")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--half", choices=(TUNE, REPORT))
    parser.add_argument("--agent", choices=SEEDS)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each on one core")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    tasks = [
        x for x in TASKS if options.half in (None, x.half) and options.agent in (None, x.agent)
    ]
    play_missing(options.folder, tasks, options.jobs)
    for group in dict.fromkeys((task.half, task.agent) for task in tasks):
        report(options.folder, [task for task in tasks if (task.half, task.agent) == group])


if __name__ == "__main__":
    main()
