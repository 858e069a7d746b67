"""The time of one greedy `act`, in each way of running a policy. Run it on an idle machine.

Usage: python benchmarks/latency.py. Needs the litert and onnx extras.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from peers import peer_python

BATCHES = (1, 64)
TURNS, CALLS = 10, 200


def time_calls(act, batch):
    """One observation has no batch axis, as an env gives it."""
    observations = np.random.default_rng(0).normal(size=(CALLS, batch, 4)).astype(np.float32)
    seconds = []
    for observation in observations:
        shown = observation if batch > 1 else observation[0]
        started = time.perf_counter()
        act(shown)
        seconds.append(time.perf_counter() - started)
    return seconds


def answer_as_baselines():
    import stable_baselines3

    # Its default network is ours: 2x64 with tanh.
    model = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", device="cpu")
    for line in sys.stdin:
        seconds = time_calls(lambda shown: model.predict(shown, deterministic=True), int(line))
        print(json.dumps(seconds), flush=True)


def start(stack, *command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = stack.enter_context(subprocess.Popen(command, **pipes))
    stack.callback(process.terminate)
    return process


def ways(stack):
    """Returns functions from a batch size to the seconds of some calls."""
    import agents_tk as atk
    import exporters
    from exporters.runtime.acting import Actor
    from exporters.saving.conversion import FORMATS

    folder = stack.enter_context(tempfile.TemporaryDirectory())
    agent = atk.PPO("CartPole-v1", seed=0)
    version = agent.export(folder)
    policies = {"`agent.act`": agent, "`load_policy`": exporters.load_policy(version)}
    for name, title in {"litert": "LiteRT", "onnx": "ONNX Runtime"}.items():
        content = Path(exporters.convert_policy(version, folder, name)).read_bytes()
        policies[title] = Actor(agent.policy.spec, FORMATS[name].load(content, agent.policy.spec))
    flags = "--embedded", "--rest-port", "0", "--grpc-port", "0"
    server = start(stack, sys.executable, "-m", "agents_tk", "serve", folder, *flags)
    for _ in range(2):
        protocol, url = server.stdout.readline().split(": ")
        policies[f"{protocol}, embedded server"] = exporters.connect_policy(url.strip())
    peer = start(stack, peer_python("stable-baselines3"), __file__, "--peer")

    def ask_peer(batch):
        print(batch, file=peer.stdin, flush=True)
        return json.loads(peer.stdout.readline())

    timers = {name: lambda batch, x=x: time_calls(x.act, batch) for name, x in policies.items()}
    return timers | {"Stable-Baselines3's `predict`": ask_peer}


def main():
    with contextlib.ExitStack() as stack:
        timers = ways(stack)
        # Short turns, so that a slow spell falls on all alike. The first only warms up.
        turns = [
            {(name, batch): timer(batch) for name, timer in timers.items() for batch in BATCHES}
            for _ in range(TURNS + 1)
        ][1:]
    print(f"| Microseconds | Batch 1, p50 | p99 | Batch 64, p50 | p99 |\n{'|---' * 5}|")
    for name in timers:
        times = [
            np.percentile([turn[name, batch] for turn in turns], [50, 99]) for batch in BATCHES
        ]
        print(f"| {name} | {' | '.join(f'{1e6 * x:,.0f}' for x in np.ravel(times))} |")


if __name__ == "__main__":
    answer_as_baselines() if "--peer" in sys.argv else main()
