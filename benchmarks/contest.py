"""The contenders, and the means to drive each in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from peers import peer_python


class Contender(NamedTuple):
    title: str
    module: str
    peer: str | None = None  # None runs it with this Python.
    options: dict | None = None


CONTENDERS = {
    "compiled": Contender("agents-tk, compiled env", "ours", options={"compiled": True}),
    "python": Contender("agents-tk, Python envs", "ours", options={"compiled": False}),
    "rejax": Contender("Rejax", "rejax_peer", "rejax"),
    "sbx": Contender("SBX", "baselines", "sbx", {"package": "sbx"}),
    "sb3": Contender(
        "Stable-Baselines3", "baselines", "stable-baselines3", {"package": "stable_baselines3"}
    ),
    "tf-agents": Contender("TF-Agents", "tf_agents_peer", "tf-agents"),
}


class Worker:
    """A running `worker.py`. It uses no processor between two requests."""

    def __init__(self, contender, work, seed=0):
        python = peer_python(contender.peer) if contender.peer else sys.executable
        task = json.dumps([contender.module, work, seed, contender.options or {}])
        self.contender = contender
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.started = time.perf_counter()
        self._process = subprocess.Popen(
            [python, Path(__file__).with_name("worker.py"), task],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            env={"TF_CPP_MIN_LOG_LEVEL": "3", **os.environ},
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()
        self._errors.close()

    def ask(self, request):
        """Sends a number of steps to train for, or "score"."""
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return json.loads(answer)
        self._errors.seek(0)
        sys.exit(f"{self.contender.title} failed:\n{self._errors.read()}")
