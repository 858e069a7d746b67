"""d3rlpy's IQL on some recordings. Each line of its input is a number of updates to time."""

import json
import sys
import time

import d3rlpy
import numpy as np


def episodes(path):
    with np.load(path) as file:
        lengths = file["lengths"]
        observations = np.split(file["observations"], np.cumsum(lengths + 1)[:-1])
        rest = (
            np.split(file[x], lengths.cumsum()[:-1]) for x in ("actions", "rewards", "terminations")
        )
        for seen, actions, rewards, ends in zip(observations, *rest, strict=True):
            yield d3rlpy.dataset.Episode(seen[:-1], actions, rewards[:, None], bool(ends[-1]))


found = [episode for path in sys.argv[1:] for episode in episodes(path)]
data = d3rlpy.dataset.create_infinite_replay_buffer(found)
# Its defaults are ours: two critics, layers of 256 and 256, and batches of 256.
agent = d3rlpy.algos.IQLConfig(
    observation_scaler=d3rlpy.preprocessing.StandardObservationScaler()
).create()
quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
for line in sys.stdin:
    started = time.perf_counter()
    agent.fit(data, n_steps=int(line), n_steps_per_epoch=int(line), **quiet)
    print(json.dumps({"speed": int(line) / (time.perf_counter() - started)}), flush=True)
