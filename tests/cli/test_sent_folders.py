"""A folder that someone has sent chooses no code to run."""

import json
import shutil
import sys
import zipfile

import keras
import pytest

import agents_tk as atk
from agents_tk.cli import commands
from tests.helpers import DATA, ROOT, python, score

MARKER = "open('MARK', 'w').close()\n"


@pytest.fixture
def sent(tmp_path, monkeypatch):
    run = tmp_path / "sent"
    shutil.copytree(DATA / "version-1" / "run", run, copy_function=shutil.copyfile)
    (run / "marker.py").write_text(MARKER)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield run
    for name in ("sent", "sent.marker"):
        sys.modules.pop(name, None)
    assert not list(tmp_path.rglob("MARK"))


def name_env(run, env):
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"env": env}))


@pytest.mark.parametrize("env", ["sent.marker:make", "sent.marker:Pole-v0", "ALE/marker:Pong-v5"])
@pytest.mark.parametrize("part", ["", "policy", "policy/1", "checkpoints", "agent.keras"])
def test_evaluate_imports_no_env_that_the_folder_names(sent, env, part):
    name_env(sent, env)
    with pytest.raises(ValueError, match=f"imports a module.*add --env {env}"):
        score(sent / part, None)


def test_evaluate_opens_no_port_to_others_that_the_folder_names(sent):
    name_env(sent, "godot://127.0.0.1:0?timeout=0.01&allow%5Fremote=true")
    with pytest.raises(ValueError, match="opens a port to other hosts"):
        score(sent, None)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["export", "inspect", "plot"])
def test_other_commands_import_no_env(sent, command):
    name_env(sent, "sent.marker:make")
    commands.main([command, "sent"], standalone_mode=False)


def test_an_agents_file_runs_no_code(sent):
    def code(x):
        open("MARK", "w").close()
        return x

    code.__name__ = "<lambda>"
    atk.AlphaZero("tictactoe", seed=0, hidden_units=[]).save(sent / "whole.keras")
    changes = {
        "names the code": {"game": "sent.marker:make"},
        "Lambda": {"encoder": keras.saving.serialize_keras_object(keras.layers.Lambda(code))},
    }
    for message, change in changes.items():
        path = sent / "changed.keras"
        with zipfile.ZipFile(sent / "whole.keras") as old, zipfile.ZipFile(path, "w") as new:
            config = json.loads(old.read("config.json"))
            config["config"]["arguments"] |= change
            for name in old.namelist():
                new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
        with pytest.raises(ValueError, match=message):
            score(path, "tictactoe")


@pytest.mark.slow
def test_a_file_in_the_working_folder_answers_no_optional_import(sent):
    for name in ("jax", "torch", "optree", "pydot", "pandas", "scipy", "cloud_tpu_client"):
        (sent / f"{name}.py").write_text(MARKER)
    # -P leaves the working folder off the path, as the installed script does.
    flags = "evaluate", ".", "--episodes", 1
    python("-P", "-m", "agents_tk", *flags, cwd=sent, PYTHONPATH=str(ROOT))
