"""IQL on logs of mixed quality: beside the logs and cloning, and for speed beside d3rlpy.

Usage: python benchmarks/offline.py FOLDER [logs] [scores] [overrated] [speed] [--envs ENV ...]

The logs are kept in FOLDER, so that each part can run by itself.
"""

import argparse
import json
import statistics
import subprocess
import time
import warnings
from pathlib import Path

from imitation import report, score
from peers import peer_python

import agents_tk as atk

ENVS = "Pendulum-v1", "Hopper-v5"
# The shares of a PPO run, with the env's preset, after which it draws these many episodes.
STAGES, EPISODES_A_STAGE = (0, 0.05, 0.1, 0.2, 0.4, 1), 50
STEPS, SEEDS = 200_000, range(3)
TIMED_UPDATES, ROUNDS = 2000, 5


def recordings(folder, env):
    return [folder / f"{env}-{index}.npz" for index in range(len(STAGES))]


def stages(folder, env):
    """The exports of the policies that have made the recordings."""
    return [path.with_suffix("") for path in recordings(folder, env)]


def logs(folder, envs):
    folder.mkdir(parents=True, exist_ok=True)
    for env in envs:
        if (paths := recordings(folder, env))[-1].exists():
            continue
        agent = atk.PPO.from_preset(env, seed=0)
        planned = agent.planned_steps or STEPS
        for index, (share, path) in enumerate(zip(STAGES, paths, strict=True)):
            if (steps := round(share * planned) - int(agent.env_steps.numpy())) > 0:
                agent.fit(env, steps, verbose=0)
            agent.export(stages(folder, env)[index])
            path.unlink(missing_ok=True)
            options = {"episodes": EPISODES_A_STAGE, "greedy": False, "seed": 10_000 * (index + 1)}
            score = agent.evaluate(env, record=path, verbose=0, **options)["episode_return"]
            print(f"{env} after {share:.0%} of training: {score:.1f}", flush=True)


def scores(folder, envs):
    settings = {"n_step": 5, "learning_rate": atk.schedules.Linear(3e-4, 0, STEPS)}
    for env in envs:
        data, held_out = atk.read_dataset(recordings(folder, env)).split()
        print(f"| {env}: the {len(data):,} logged steps | {data.returns.mean():.1f} | |")
        rows = {"cloning": [], "IQL": []}
        for seed in SEEDS:
            atk.imitate(clone := atk.IQL(data, seed=seed), data, verbose=0)
            rows["cloning"].append(score(clone, env))
            (agent := atk.IQL(data, seed=seed, **settings)).fit(data, STEPS, verbose=0)
            rows["IQL"].append(score(agent, env))
            print(f"Seed {seed} scores {rows['IQL'][-1]:.1f}.", atk.estimate(agent, held_out))
        for title, found in rows.items():
            report(f"{env}: {title}", found)


def overrated(folder, envs):
    """On the last env, with settings that suit it badly, to see whether fitted Q notices."""
    data, held_out = atk.read_dataset(recordings(folder, envs[-1])).split()
    for seed in SEEDS:
        agent = atk.IQL(data, seed=seed, advantage_weight=3, n_step=1, anneal_learning_rate=False)
        agent.fit(data, STEPS, verbose=0)
        print(f"Seed {seed} scores {score(agent, envs[-1]):.1f}.", atk.estimate(agent, held_out))


def speed(folder, envs):
    """On the last env. Each has its own copy of the data, and they take turns."""
    warnings.filterwarnings("ignore", "Training has not yet drawn")
    paths = recordings(folder, envs[-1])
    script = Path(__file__).parent / "contenders" / "d3rlpy_peer.py"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    agent = atk.IQL(data := atk.read_dataset(paths), seed=0)
    agent.replay_buffer().add(data)

    def ours():
        before, started = int(agent.updates.numpy()), time.perf_counter()
        agent.fit(data, TIMED_UPDATES / agent.settings.updates_per_step, epochs=1, verbose=0)
        return (int(agent.updates.numpy()) - before) / (time.perf_counter() - started)

    with subprocess.Popen([peer_python("d3rlpy"), script, *paths], **pipes) as peer:

        def theirs():
            print(TIMED_UPDATES, file=peer.stdin, flush=True)
            return json.loads(next(x for x in peer.stdout if x.startswith("{")))["speed"]

        _, *pairs = [(ours(), theirs()) for _ in range(1 + ROUNDS)]
    speeds = [statistics.median(side) for side in zip(*pairs, strict=True)]
    ratios = sorted(round(one / other, 2) for one, other in pairs)
    print("Updates a second: {:.0f} here, {:.0f} in d3rlpy.".format(*speeds), "Ratios:", ratios)


def main(usage, envs, *functions):
    parts = {part.__name__: part for part in functions}
    parser = argparse.ArgumentParser(description=usage)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    parser.add_argument("--envs", nargs="+", default=envs)
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        parts[name](arguments.folder, arguments.envs)


if __name__ == "__main__":
    main(__doc__, ENVS, logs, scores, overrated, speed)
