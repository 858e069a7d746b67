"""One seed gives one result, though the env draws from the global generators."""

import multiprocessing
import random
from pathlib import Path

import numpy as np
import pytest

from agents_tk.core import global_seeds
from agents_tk.runs.recipe import Recipe, origin
from tests.forking import forked
from tests.outsiders import WITHOUT_XLA

SHOP = """
import random, numpy as np
from tests.toy_envs import Counter

def draw(when):
    print("drawn", when, random.random(), np.random.rand())

class Shop(Counter):
    def step(self, action):
        draw("step")
        return super().step(action)

draw("import")
"""


@pytest.mark.slow
def test_training_resuming_and_evaluating(tmp_path):
    def draws(command):
        output = forked(WITHOUT_XLA, *command.split(), cwd=tmp_path).stdout
        return [line for line in output.splitlines() if line.startswith("drawn")]

    (tmp_path / "shop.py").write_text(SHOP)
    train = "train shop:Shop --seed 3 --num-envs 1 --rollout-length 4 --hidden-units 4 --quiet"
    first, again = (draws(f"{train} --steps 4 --out {out}") for out in "ab")
    assert len(first) > 4
    assert first == again
    resumed = draws(f"{train} --steps 8 --out a --resume")
    assert resumed[0] == first[0]
    assert not set(resumed[-4:]) & set(first)
    export, agent, other = (
        draws(f"evaluate {words} --env shop:Shop --episodes 1")
        for words in ("a", "a/agent.keras", "a --seed 1")
    )
    assert export == agent
    assert not set(export) & set(other)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_each_forked_worker_has_numbers_of_its_own(monkeypatch):
    def in_worker():
        context = multiprocessing.get_context("fork")
        reader, writer = context.Pipe()
        worker = context.Process(target=lambda: writer.send([random.random(), np.random.rand()]))
        worker.start()
        worker.join()
        return reader.recv()

    monkeypatch.setattr(global_seeds, "_keys", [])
    rounds = []
    for _ in range(2):
        global_seeds.seed_globals(2**63 - 1, global_seeds.IMPORTING)
        rounds.append(in_worker() + in_worker())
    assert rounds[0] == rounds[1]
    assert len(set(rounds[0])) == 4


def test_a_run_says_where_its_settings_are_from():
    known, other = (Recipe.resolve({"env": name}) for name in ("CartPole-v1", "a"))
    assert origin(known, True, None) == "its preset"
    assert origin(known, True, Path("a.toml")) == "its preset and a.toml"
    assert origin(known, False, Path("a.toml")) == origin(other, True, Path("a.toml")) == "a.toml"
    assert origin(other, True, None) == "the default settings"
