"""One contender in a process of its own, which answers each line of JSON with another."""

import importlib
import json
import os
import resource
import sys
import time

import works

EPISODES = 20


def score(act):
    """Returns the mean return of greedy episodes of Gymnasium's CartPole, played side by side."""
    import gymnasium
    import numpy as np

    envs = gymnasium.vector.SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * EPISODES)
    observations, _ = envs.reset(seed=1000)
    playing, total = np.ones(EPISODES, bool), 0.0
    while playing.any():
        observations, rewards, terminated, truncated, _ = envs.step(np.asarray(act(observations)))
        total += rewards[playing].sum()
        playing &= ~(terminated | truncated)
    return total / EPISODES


def main():
    # Whatever the toolkit prints must stay out of the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    module, name, seed, options = json.loads(sys.argv[1])
    contender = importlib.import_module(f"contenders.{module}")
    train, act = contender.start(works.WORKS[name], seed, **options)
    for line in sys.stdin:
        request = json.loads(line)
        started = time.perf_counter()
        result = score(act) if request == "score" else train(request)
        answer = {
            "seconds": time.perf_counter() - started,
            "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3,
            "score": result if request == "score" else None,
        }
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
