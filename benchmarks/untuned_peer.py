"""Stable-Baselines3 with its defaults, for `untuned.py`. It trains with --steps, or else scores."""

import argparse
import importlib
import statistics
from pathlib import Path

import gymnasium
import stable_baselines3
from untuned_tasks import EPISODES


def make_env(name):
    module, _, factory = name.rpartition(":")
    env = getattr(importlib.import_module(module), factory)() if module else gymnasium.make(name)
    # It would take a small grid of codes for pixels, and divide them by 255.
    is_grid = len(env.observation_space.shape or ()) > 1
    return gymnasium.wrappers.FlattenObservation(env) if is_grid else env


def episode_return(model, env, seed):
    observation, total, is_over = env.reset(seed=seed)[0], 0.0, False
    while not is_over:
        action = model.predict(observation, deterministic=True)[0]
        observation, reward, terminated, truncated, _ = env.step(action)
        total, is_over = total + float(reward), terminated or truncated
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("agent", "env", "folder"):
        parser.add_argument(name)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seed", type=int)
    options = parser.parse_args()
    algorithm = getattr(stable_baselines3, options.agent.upper())
    env, path = make_env(options.env), Path(options.folder) / "model.zip"
    if options.steps:
        policy = "MlpPolicy" if env.observation_space.shape else "MultiInputPolicy"
        algorithm(policy, env, seed=options.seed).learn(options.steps).save(path)
        print(path)
    else:
        model = algorithm.load(path)
        print(statistics.mean(episode_return(model, env, seed) for seed in range(EPISODES)))


if __name__ == "__main__":
    main()
