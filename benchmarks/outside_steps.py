"""The steps that PPO takes to reach 475 on Gymnasium's CartPole, in process and through a client.

Both have the default settings and 16 envs. The greedy policy plays 20 episodes after each rollout.
"""

import concurrent.futures
import functools
import statistics

import gymnasium
import numpy as np

import agents_tk as atk
from agents_tk_client import Client, EpisodeBuffer

SEEDS, ROLLOUT, MOST_ROLLOUTS = 5, 2048, 100
SPEC = {"observation": {"shape": [4]}, "action": {"choices": 2}}
make_env = functools.partial(gymnasium.make, "CartPole-v1")


def simulate(address, seed):
    envs = gymnasium.vector.SyncVectorEnv([make_env] * 16, autoreset_mode="Disabled")
    observations, episodes = envs.reset(seed=100 * seed)[0], EpisodeBuffer()
    result = (client := Client(SPEC, address, seed=seed)).connect()
    while result:
        while len(episodes) < client.steps_wanted:
            decision = client.act(observations)
            observations, rewards, terminated, truncated, _ = envs.step(decision.action)
            episodes.add(decision, rewards, terminated, truncated, observations)
            if np.any(ended := terminated | truncated):
                observations = envs.reset(options={"reset_mask": ended})[0]
        result = client.send(episodes)


def steps_to_target(env, seed):
    agent, target = (
        atk.PPO(env, seed=seed),
        atk.callbacks.TargetReturn(475, monitor="val_episode_return"),
    )
    options = {"epochs": MOST_ROLLOUTS, "validation_env": make_env, "callbacks": [target]}
    history = agent.fit(env, ROLLOUT * MOST_ROLLOUTS, verbose=0, **options).history
    return int(history["env_steps"][-1]) if history["val_episode_return"][-1] >= 475 else np.inf


def outside(seed):
    with concurrent.futures.ThreadPoolExecutor() as pool, atk.Simulators("tcp://:0") as simulators:
        pool.submit(simulate, simulators.address, seed)
        return steps_to_target(simulators, seed)


def main():
    print("| Who acts | Median | Seeds 0, 1, ... |\n|---|---|---|")
    for name, run in [
        ("`fit`", functools.partial(steps_to_target, make_env)),
        ("A client", outside),
    ]:
        steps = list(map(run, range(SEEDS)))
        print(f"| {name} | {statistics.median(steps):,} | {'; '.join(f'{x:,}' for x in steps)} |")


if __name__ == "__main__":
    main()
