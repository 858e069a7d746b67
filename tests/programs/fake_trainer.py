"""A trial's process that is real up to the training, in place of which it makes up a log.

Its score is best at a learning rate of 0.01. The env's options script its faults, and each start,
epoch and end adds a line to `events` in the working folder.
"""

import os
import runpy
import signal
import sys
import time
import types
from math import log10
from pathlib import Path

import agents_tk.cli  # noqa: F401
from agents_tk.core import signals


def note(folder, event):
    with open("events", "a") as file:
        print(folder.root.name, event, os.getpid(), file=file)


def train(folder, recipe, *_):
    script, run = recipe.env_options, recipe.run
    fault = script.get(folder.root.name, script.get("all"))
    note(folder, "start")
    if fault == "kill":
        signal.raise_signal(signal.SIGKILL)
    if fault and fault.startswith("raise "):
        raise ValueError(fault.removeprefix("raise "))
    heard, size = [], run.steps // run.epochs
    rows = folder.log.read_text().splitlines() if folder.has_checkpoint() else []
    rows = rows or [f"env_steps,{'other' if fault == 'mute' else run.monitored()}"]
    with signals.handled(lambda number, frame: heard.append(number)):
        for epoch in range(len(rows), run.epochs + 1):
            score = epoch * (5 - abs(log10(recipe.settings.learning_rate) + 2))
            rows.append(f"{epoch * size},{'nan' if fault == 'nan' else score}")
            (folder.checkpoints / f"{epoch:06}-step-{epoch * size}").mkdir(parents=True)
            folder.log.write_text("\n".join(rows) + "\n")
            note(folder, f"epoch-{epoch}")
            while fault == "wait" and epoch == 2 and not (heard or Path("go").exists()):
                time.sleep(0.01)
            if heard:
                time.sleep(script.get("saving_seconds", 0))
                note(folder, "stopped")
                raise signals.interruption(heard[0])
    note(folder, "end")
    return str(folder.policy)


training = types.SimpleNamespace(train=train, saving=types.SimpleNamespace(InsideWarmUp=()))
sys.modules["agents_tk.cli.train"].import_quietly = lambda name: training
runpy.run_module("agents_tk.cli.child", run_name="__main__")
