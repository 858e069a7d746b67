"""Changing versions under load, killing the commands that do so, and the client's start.

Usage: python benchmarks/shipping.py [start|load|kills]. Run it on an idle Linux machine.
"""

import collections
import contextlib
import functools
import itertools
import logging
import multiprocessing
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import exporters
from exporters.formats import models_config
from exporters.formats.manifest import require_unchanged
from exporters.formats.versions import Base

CLIENTS, CHANGES, KILLS, STARTS = 8, 20, 50, 9
OBSERVATION = [0.0, 0.1, 0.02, -0.3]
# The versions differ in their seeds, and so in the value that they give. Two go live.
PREPARE = f"""
import agents_tk as atk, exporters
for seed in range(4):
    agent = atk.PPO("CartPole-v1", seed=seed, recurrent="gru")
    policy = exporters.load_policy(agent.export("pole", stage=seed > 1))
    state = None
    for _ in range(3):
        _, state, info = policy.act_with_info({OBSERVATION}, state)
        print(info["value"])
agent.save("agent.keras")
exporters.set_label("pole", "canary", 3)
"""
FIRST_ANSWER = f"""
import sys, exporters
exporters.connect_policy(sys.argv[1]).act({OBSERVATION})
print(next(x for x in open("/proc/self/status") if x.startswith("VmHWM")).split()[1])
"""
COMMANDS = [
    "promote BASE 4",
    "promote BASE 1",
    "promote BASE 4 --gate CartPole-v1 --episodes 2 --max-episode-steps 3",
    "rollback BASE",
    "rollback BASE --label canary",
    "label BASE canary 4",
    "export agent.keras --out BASE",
]


@contextlib.contextmanager
def serving(base):
    command = sys.executable, "-m", "agents_tk", "serve", base, "--rest-port=0", "--grpc-port=0"
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            yield server.stdout.readline().split()[1].decode()
        finally:
            server.terminate()


def start(values):
    with serving("pole") as url:
        runs = []
        for _ in range(STARTS):
            began = time.perf_counter()
            kilobytes = int(subprocess.check_output([sys.executable, "-c", FIRST_ANSWER, url]))
            runs.append((time.perf_counter() - began, kilobytes * 1024 / 1e6))
    for unit, figures in zip(("s", "MB"), zip(*runs, strict=True), strict=True):
        print(
            f"First answer: median {statistics.median(figures):.2f}, most {max(figures):.2f} {unit}"
        )


def client(url, values, stop, results):
    """A value shows both the version and the steps that its memory has had."""
    logging.disable(logging.WARNING)  # Each rollback moves some episodes to another version.
    policy, counts = exporters.connect_policy(url, retries=0), collections.Counter()
    while not stop.is_set():
        state, last, steps = None, None, 0
        for _ in range(3):
            try:
                _, state, info = policy.act_with_info(OBSERVATION, state)
            except (ConnectionError, ValueError):
                counts["dropped"] += 1
                break
            steps, last = steps + 1 if info["version"] == last else 0, info["version"]
            counts[f"from version {last}"] += 1
            counts["wrong"] += int(abs(info["value"] - values[3 * (last - 1) + steps]) > 1e-6)
    results.put(counts)


def load(values):
    assert min(abs(a - b) for a, b in itertools.combinations(values, 2)) > 1e-5
    for given in (".", "models.config"):
        base = shutil.copytree("pole", Path(tempfile.mkdtemp(dir="."), "pole"))
        stop, results, delays = multiprocessing.Event(), multiprocessing.Queue(), []
        with serving(base / given) as url:
            for _ in range(CLIENTS):
                multiprocessing.Process(target=client, args=(url, values, stop, results)).start()
            watcher = exporters.connect_policy(url)
            promotions = [functools.partial(exporters.promote, base, x) for x in (3, 4, 1, 4, 3)]
            undo = functools.partial(exporters.rollback, base)
            changes = itertools.cycle(x for promote in promotions for x in (promote, undo))
            for change in itertools.islice(changes, CHANGES):
                time.sleep(1)
                live, began = change().live, time.perf_counter()
                while watcher.act(OBSERVATION) and watcher.version != live:
                    time.sleep(0.02)
                delays.append(time.perf_counter() - began)
            stop.set()
            counts = collections.Counter({"dropped": 0})
            for _ in range(CLIENTS):
                counts.update(results.get())
        print(f"Given {given}: {dict(sorted(counts.items()))}")
        print(f"Seconds to go live: median {statistics.median(delays):.1f}, most {max(delays):.1f}")


def served(base):
    """Raises unless the base is in order, and each version that a server would take is whole."""
    state = Base(base)
    models_config.parse((base / "models.config").read_text())
    for folder in (state.served[state.live], *(x[max(x)] for x in state.copies.values())):
        require_unchanged(folder)
    assert {x.number for x in exporters.list_versions(base)} >= {1, 2, 3, 4}
    return state.live, state.labels["canary"]


def forked(command, base, last_change=None):
    """Starts a command, which kills itself in place of one change to the disk, if that is given."""
    if pid := os.fork():
        return pid
    from agents_tk.cli import main

    changes = itertools.count()

    def count(event, arguments):
        is_change = event in ("os.rename", "os.mkdir", "os.remove", "open")
        is_change &= event != "open" or (
            str(base) in str(arguments[0]) and "w" in str(arguments[1])
        )
        if is_change and next(changes) == last_change:
            os.kill(os.getpid(), signal.SIGKILL)

    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    sys.argv[1:], status = command.replace("BASE", str(base)).split(), 1
    sys.addaudithook(count)
    try:
        main()
        status = 0
    finally:
        Path("changes").write_text(str(next(changes)))
        os._exit(status)


def kills(values):
    """Half the kills come at a random time, and half at a random change to the disk."""

    draw, base, old = random.Random(0), Path("killed"), served(Path("pole"))

    def fresh():
        shutil.rmtree(base, ignore_errors=True)
        return shutil.copytree("pole", base)

    for command in COMMANDS:
        pid, began = forked(command, fresh()), time.perf_counter()
        assert os.waitpid(pid, 0)[1] == 0
        seconds, changes = time.perf_counter() - began, int(Path("changes").read_text())
        new, counts = served(base), collections.Counter()
        while counts.total() < KILLS:
            is_timed = counts.total() % 2
            pid = forked(command, fresh(), None if is_timed else draw.randrange(changes))
            if is_timed:
                time.sleep(draw.uniform(0, seconds))
                os.kill(pid, signal.SIGKILL)
            if os.WIFSIGNALED(os.waitpid(pid, 0)[1]):
                counts[{old: "old", new: "new"}.get(served(base), "neither")] += 1
        print(f"{command}: {dict(counts)}", flush=True)
    for pair in itertools.combinations_with_replacement(COMMANDS, 2):
        fresh()
        for pid in [forked(command, base) for command in pair]:
            os.waitpid(pid, 0)
        served(base)
    print("Each pair of them, started at once, has left the base in order.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        printed = subprocess.check_output([sys.executable, "-c", PREPARE])
        for name in sys.argv[1:] or ("start", "load", "kills"):
            {"start": start, "load": load, "kills": kills}[name](list(map(float, printed.split())))
