"""Env steps a second beside Stable-Baselines3, at equal settings.

Usage: python benchmarks/speed.py [WORK ...] [--repeats 5]. Run it on an otherwise idle machine.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

import gymnasium
from peers import peer_python

PEER, PYTHON_ENV, COMPILED_ENV = "Stable-Baselines3", "the same Python env", "compiled env"
CONTENDERS = (PEER, PYTHON_ENV, COMPILED_ENV)


class Work(NamedTuple):
    agent: str
    env: str
    num_envs: int
    ours: dict
    theirs: dict
    first_steps: int
    timed_steps: tuple[int, int, int]  # Several seconds' worth for each contender.


def replay_work(agent, env, units, batch, rollout, updates, timed_steps, ours, theirs):
    """One env. Each toolkit collects `rollout` steps, and then makes `updates` updates."""
    shared = {"batch_size": batch, "learning_rate": 3e-4}
    ours |= {
        "hidden_units": units,
        "rollout_length": rollout,
        "updates_per_step": updates / rollout,
    }
    ours |= {"replay_capacity": 100_000, "warmup_steps": 256}
    theirs |= {"policy_kwargs": {"net_arch": units}, "train_freq": rollout}
    theirs |= {"gradient_steps": updates, "buffer_size": 100_000, "learning_starts": 256}
    return Work(agent, env, 1, shared | ours, shared | theirs, 384, timed_steps)


WORKS = {
    "ppo": Work(
        "PPO",
        "CartPole-v1",
        16,
        {"rollout_length": 128, "update_epochs": 4, "minibatches": 4, "learning_rate": 3e-4},
        {"n_steps": 128, "n_epochs": 4, "batch_size": 512, "learning_rate": 3e-4},
        4096,
        (102_400, 204_800, 819_200),
    ),
    "dqn": replay_work(
        "DQN",
        "CartPole-v1",
        units=[64, 64],
        batch=64,
        rollout=64,
        updates=16,
        timed_steps=(12_800, 38_400, 192_000),
        ours={"double": False, "n_step": 1, "initial_epsilon": 0.05},
        theirs={"target_update_interval": 400, "exploration_initial_eps": 0.05},
    ),
    "sac": replay_work(
        "SAC",
        "Pendulum-v1",
        units=[256, 256],
        batch=256,
        rollout=64,
        updates=64,
        timed_steps=(768, 1920, 1920),
        ours={},
        theirs={},
    ),
}
# The same steps and updates in an iteration, from the 16 envs that `fit` runs by default.
WORKS["dqn-16"] = WORKS["dqn"]._replace(
    num_envs=16,
    ours=WORKS["dqn"].ours | {"rollout_length": 4},
    theirs=WORKS["dqn"].theirs | {"train_freq": 4},
)


def ours(work, env):
    import agents_tk as atk

    agent = getattr(atk, work.agent)(env, seed=0, **work.ours)

    def train(steps):
        agent.fit(env, steps, epochs=1, num_envs=work.num_envs, verbose=0)
        return agent.train_function.experimental_get_tracing_count()

    return train


def theirs(work, make_env):
    import stable_baselines3
    from stable_baselines3.common.vec_env import DummyVecEnv

    envs, algorithm = (
        DummyVecEnv([make_env] * work.num_envs),
        getattr(stable_baselines3, work.agent),
    )
    model = algorithm("MlpPolicy", envs, seed=0, device="cpu", **work.theirs)

    def train(steps):
        model.learn(steps, reset_num_timesteps=False)

    return train


def measure(work, contender):
    """Times a second call of the public training method, after a short first one."""
    env = work.env if contender == COMPILED_ENV else functools.partial(gymnasium.make, work.env)
    train = (theirs if contender == PEER else ours)(work, env)
    steps = work.timed_steps[CONTENDERS.index(contender)]
    started = time.perf_counter()
    train(work.first_steps)
    warmed = time.perf_counter()
    traces = train(steps)
    speed = steps / (time.perf_counter() - warmed)
    return {"speed": speed, "first_call": warmed - started, "traces": traces}


def compare(name, repeats):
    pythons = dict.fromkeys(CONTENDERS, sys.executable) | {PEER: peer_python("stable-baselines3")}
    results = {contender: [] for contender in CONTENDERS}
    # In turn, so that a slow spell of the machine falls on all alike.
    for _ in range(repeats):
        for contender, python in pythons.items():
            output = subprocess.check_output([python, __file__, name, "--only", contender])
            results[contender].append(json.loads(output))
    baseline = statistics.median(run["speed"] for run in results[PEER])
    for contender, runs in results.items():
        speeds = [run["speed"] for run in runs]
        speed = statistics.median(speeds)
        first_call = statistics.median(run["first_call"] for run in runs)
        print(
            f"| {name} | {contender} | {speed:,.0f} | {min(speeds):,.0f} to {max(speeds):,.0f} "
            f"| {speed / baseline:.1f}x | {first_call:.1f} s | {runs[0]['traces'] or ''} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", help=f"any of {', '.join(WORKS)}; the default is all")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=CONTENDERS, help="measure one, once, in this process")
    options = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if not options.only:
        print("| Work | | Steps/s | Range | Ratio | First call | Traces |\n" + "|---" * 7 + "|")
    for name in options.works or WORKS:
        if options.only:
            print(json.dumps(measure(WORKS[name], options.only)))
        else:
            compare(name, options.repeats)


if __name__ == "__main__":
    main()
