"""One seed of SAC on HalfCheetah-v5, beside Stable-Baselines3 with the same budget.

Usage: python benchmarks/half_cheetah.py [--only ours|peer]. Needs the mujoco extra.
"""

import argparse
import subprocess
import sys

from peers import peer_python
from scores import EPISODES, Row, score

ENV, STEPS, WARMUP_STEPS = "HalfCheetah-v5", 100_000, 10_000


def peer_score():
    """With the RL Baselines3 Zoo's settings, and the episodes that `agents-tk evaluate` plays."""
    import gymnasium
    from stable_baselines3 import SAC

    model = SAC("MlpPolicy", ENV, seed=0, learning_starts=WARMUP_STEPS, device="cpu").learn(STEPS)
    env, total = gymnasium.make(ENV), 0.0
    for episode in range(EPISODES):
        (observation, _), ends = env.reset(seed=episode), ()
        while not any(ends):
            action, _ = model.predict(observation, deterministic=True)
            observation, reward, *ends, _ = env.step(action)
            total += reward
    return total / EPISODES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["ours", "peer"])
    only = parser.parse_args().only
    if only != "peer":
        row = Row("sac", ENV, target=0, flags=("--steps", STEPS))
        print(f"| agents-tk | {score(row, seed=0):.0f} |", flush=True)
    if only != "ours":
        code = (
            "import half_cheetah; print(f'| Stable-Baselines3 | {half_cheetah.peer_score():.0f} |')"
        )
        subprocess.run([peer_python("stable-baselines3"), "-c", code], cwd=sys.path[0], check=True)


if __name__ == "__main__":
    main()
