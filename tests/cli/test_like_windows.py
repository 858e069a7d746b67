"""The commands, without what Windows lacks."""

import asyncio
import json
import os
import sys
from pathlib import Path
from unittest import mock

import mcp
import pytest

from agents_tk.checkpoints import folders
from exporters.formats import staging
from tests.forking import forked, started
from tests.helpers import python
from tests.outsiders import PROGRAMS

PROGRAM = PROGRAMS / "like_windows.py"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="its stand-in for locks needs /proc")


@pytest.mark.slow
@on_linux
def test_a_run_is_trained_steered_exported_and_scored(tmp_path):
    async def stop():
        words = [str(PROGRAM), "mcp", str(run), "--enable", "stop"]
        server = mcp.StdioServerParameters(command=sys.executable, args=words, env=dict(os.environ))
        async with mcp.Client(server) as connection:
            return await connection.call_tool("stop", {})

    run = tmp_path / "run"
    flags = "GridWorld-v0 --steps 1e9 --num-envs 2 --rollout-length 8 --hidden-units 4 --out"
    with started(PROGRAM, "train", *flags.split(), run) as trainer:
        assert trainer.first_lines(1)[0].startswith("Training")
        assert "-step-" in python(PROGRAM, "control", run, "checkpoint").stdout
        second = forked(PROGRAM, "train", "--resume", "--out", run, check=False)
        assert "Another process is training" in second.stderr
        assert not asyncio.run(stop()).is_error
        trainer.wait()
    assert json.loads(python(PROGRAM, "control", run, "status", "--json").stdout)["error"] is None
    assert forked(PROGRAM, "export", run).stdout.endswith("policy/2\n")
    record = tmp_path / "episodes.npz"
    assert "mean return" in forked(PROGRAM, "evaluate", run, "--record", record).stdout


@on_linux
def test_a_run_that_cannot_start_says_why_and_leaves_nothing(tmp_path):
    result = forked(PROGRAM, "train", "Cartpole-v1", cwd=tmp_path, check=False)
    assert "Did you mean `CartPole-v1`" in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_rename_outlasts_a_reader(tmp_path):
    with mock.patch.object(Path, "replace", side_effect=[PermissionError, tmp_path]):
        assert staging.rename(tmp_path / "a", tmp_path) == tmp_path


def test_a_killed_save_is_cleared_away_with_no_lock_on_its_folder(tmp_path):
    for name in (f".staging-{'0' * 32}", f"best/.staging-{'f' * 32}", "000001-step-8"):
        (tmp_path / name).mkdir(parents=True)
    folders.remove_unfinished(tmp_path)
    assert {path.name for path in tmp_path.rglob("*")} == {"best", "000001-step-8"}
