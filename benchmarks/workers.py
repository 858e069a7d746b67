"""Ray workers: what they learn, how they scale, and what a rollout costs. Needs the ray extra.

Usage: python benchmarks/workers.py [PART ...]. Run `scaling` and `costs` on an idle machine.
"""

import argparse
import collections
import functools
import statistics
import tempfile
import time
from unittest import mock

import gymnasium
import keras
import numpy as np
import tensorflow as tf
from works import WORKS, make_env

import agents_tk as atk
import exporters
from agents_tk.collectors.player import Player, Share
from agents_tk.collectors.workers import WorkerCollector
from agents_tk.envs.source import EnvSource

ENV, STEPS, SEEDS = "CartPole-v1", 1_000_000, 3
make_cartpole = functools.partial(gymnasium.make, ENV)


def delayed(versions):
    """Has every job go out with weights this many versions older than the newest."""
    offer, past = WorkerCollector.offer, collections.deque(maxlen=versions + 1)

    def older(workers):
        newest = offer(workers)
        if not past or past[-1][0] != newest[0]:
            past.append(newest)
        return past[0]

    return mock.patch.object(WorkerCollector, "offer", older)


def learning():
    print("| Added lag | Mean lag | Median | Seeds 0, 1, ... |\n|---|---|---|---|")
    for added in (0, 3, 8):
        scores, lags = [], []
        for seed in range(SEEDS):
            agent = atk.IMPALA(ENV, seed=seed, learning_rate=atk.schedules.Linear(2e-3, 0, STEPS))
            with delayed(added), tempfile.TemporaryDirectory() as folder:
                history = agent.fit(ENV, STEPS, workers=2, max_lag=4 + added, verbose=0).history
                policy = exporters.load_policy(agent.export(folder))
                scores.append(atk.evaluate(policy, make_cartpole, episodes=50)["episode_return"])
            lags += history["policy_lag"]
        listed = ", ".join(f"{score:.1f}" for score in scores)
        cells = added, f"{np.mean(lags):.1f}", f"{statistics.median(scores):.1f}", listed
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def make_sleepy():
    return gymnasium.wrappers.TransformReward(make_cartpole(), lambda x: time.sleep(0.005) or x)


def steady_speed(agent, env, iterations, **options):
    """Returns steps a second over the second half of a run, by the clock on the wall."""
    marks = []

    def mark(batch, logs):
        marks.append((logs["env_steps"], time.perf_counter()))

    clock = keras.callbacks.LambdaCallback(on_train_batch_end=mark)
    steps = iterations * options["num_envs"] * agent.prepare(options["num_envs"])
    agent.fit(env, steps, epochs=1, callbacks=[clock], verbose=0, **options)
    taken, seconds = np.subtract(marks[-1], marks[len(marks) // 2])
    return taken / seconds


def scaling():
    print("| Agent | 1 worker | 4 workers | Ratio |\n|---|---|---|---|")
    for kind in (atk.IMPALA, atk.PPO):
        one, four = (
            steady_speed(kind(ENV, rollout_length=32), make_sleepy, 24, num_envs=4 * n, workers=n)
            for n in (1, 4)
        )
        print(f"| {kind.__name__} | {one:,.0f} | {four:,.0f} | {four / one:.2f} |", flush=True)


def median_seconds(function, turns=9, clock=time.perf_counter):
    seconds = []
    for _ in range(turns):
        started = clock()
        function()
        seconds.append(clock() - started)
    return statistics.median(seconds)


def costs():
    """Each for one rollout of 4 envs x 32 steps."""
    print(f"| Env | Rollout | Weights | Playing | Learning | Handing over |\n{'|---' * 6}|")
    pong = functools.partial(make_env, WORKS["pixels"])
    for name, env, units in [("CartPole", make_cartpole, (64, 64)), ("Pong", pong, ())]:
        agent = atk.IMPALA(env, hidden_units=units)
        player = Player(agent.policy, EnvSource(env), Share(4, 32, False, False), [0])
        rollout = sum(x.nbytes for x in tf.nest.flatten(player.play()))
        weights = sum(np.asarray(x).nbytes for x in agent.policy.get_weights())
        playing = median_seconds(player.play)
        agent.fit(env, 2 * 512, num_envs=16, verbose=0)
        before = agent.timings()["learning"]
        agent.fit(env, 8 * 512, num_envs=16, verbose=0)
        learning = (agent.timings()["learning"] - before) / (8 * 4)
        handing = handing_over(atk.IMPALA(env, hidden_units=units), env)
        times = " | ".join(f"{1e3 * x:,.1f} ms" for x in (playing, learning, handing))
        print(
            f"| {name} | {rollout / 1e3:,.0f} kB | {weights / 1e3:,.0f} kB | {times} |", flush=True
        )


def handing_over(agent, env):
    """Returns the processor time that the learner's process spends on a worker, less learning."""
    collector = WorkerCollector(EnvSource(env), agent, 4, 1, None, 0)

    def take_one():
        while not collector.wait(32):
            pass
        collector.collect((), 32, None)

    try:
        collector.attach(32, None)
        take_one()
        return median_seconds(take_one, 21, time.process_time)
    finally:
        collector.close(None)


def main():
    parts = {part.__name__: part for part in (scaling, costs, learning)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
