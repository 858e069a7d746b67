"""PPO's env steps a second on CartPole, beside Stable-Baselines3, at equal settings.

Usage: python benchmarks/speed.py [--repeats 5]. Run it on an otherwise idle machine.
The first run installs Stable-Baselines3 into .peers/, in a venv of its own.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import time
import venv
from pathlib import Path

import gymnasium

NUM_ENVS, ROLLOUT_LENGTH, UPDATE_EPOCHS, MINIBATCHES, HIDDEN_UNITS = 16, 128, 4, 4, (64, 64)
ITERATION = NUM_ENVS * ROLLOUT_LENGTH
PEER = Path(__file__).resolve().parents[1] / ".peers" / "stable-baselines3"
PEER_PACKAGES = ["torch==2.13.0", "stable-baselines3==2.9.2", f"gymnasium=={gymnasium.__version__}"]


def make_env():
    return gymnasium.make("CartPole-v1")


def ours(env):
    import agents_tk as atk

    agent = atk.PPO(
        env,
        seed=0,
        rollout_length=ROLLOUT_LENGTH,
        update_epochs=UPDATE_EPOCHS,
        minibatches=MINIBATCHES,
        hidden_units=HIDDEN_UNITS,
        learning_rate=3e-4,
    )

    def train(steps):
        agent.fit(env, steps, epochs=1, num_envs=NUM_ENVS, verbose=0)
        return agent.train_function.experimental_get_tracing_count()

    return train


def stable_baselines3():
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    model = PPO(
        "MlpPolicy",
        DummyVecEnv([make_env] * NUM_ENVS),
        seed=0,
        n_steps=ROLLOUT_LENGTH,
        n_epochs=UPDATE_EPOCHS,
        batch_size=ITERATION // MINIBATCHES,
        policy_kwargs={"net_arch": list(HIDDEN_UNITS)},
        learning_rate=3e-4,
        device="cpu",
    )

    def train(steps):
        model.learn(steps, reset_num_timesteps=False)

    return train


# Each one's trainer, and enough iterations for several seconds.
CONTENDERS = {
    "Stable-Baselines3": (stable_baselines3, 50),
    "agents-tk, the same Python envs": (functools.partial(ours, make_env), 100),
    "agents-tk, compiled env": (functools.partial(ours, "CartPole-v1"), 400),
}


def measure(name):
    """Times a second call of the public training method, after a short first one."""
    build, iterations = CONTENDERS[name]
    train = build()
    started = time.perf_counter()
    train(2 * ITERATION)
    warmed = time.perf_counter()
    traces = train(iterations * ITERATION)
    speed = iterations * ITERATION / (time.perf_counter() - warmed)
    return {"speed": speed, "first_call": warmed - started, "traces": traces}


def peer_python():
    python = PEER / "bin" / "python"
    if not (PEER / "installed").exists():
        venv.create(PEER, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *PEER_PACKAGES], check=True)
        (PEER / "installed").touch()
    return python


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=CONTENDERS, help="measure one, once, in this process")
    options = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if options.only:
        print(json.dumps(measure(options.only)))
        return

    pythons = dict.fromkeys(CONTENDERS, sys.executable) | {"Stable-Baselines3": peer_python()}
    results = {name: [] for name in CONTENDERS}
    # In turn, so that a slow spell of the machine falls on all alike.
    for _ in range(options.repeats):
        for name, python in pythons.items():
            output = subprocess.check_output([python, __file__, "--only", name])
            results[name].append(json.loads(output))

    baseline = statistics.median(run["speed"] for run in results["Stable-Baselines3"])
    print("| | Steps/s | Range | Ratio | First 2 iterations | Traces |\n|---|---|---|---|---|---|")
    for name, runs in results.items():
        speeds = [run["speed"] for run in runs]
        speed = statistics.median(speeds)
        first_call = statistics.median(run["first_call"] for run in runs)
        print(
            f"| {name} | {speed:,.0f} | {min(speeds):,.0f} to {max(speeds):,.0f} "
            f"| {speed / baseline:.1f}x | {first_call:.1f} s | {runs[0]['traces'] or ''} |"
        )


if __name__ == "__main__":
    main()
