import json
import shutil
import types

import pytest

from agents_tk.runs import client_settings
from agents_tk.runs.folder import RunFolder
from agents_tk.runs.recipe import Recipe, read_settings
from tests.forking import forked
from tests.helpers import ROOT


def command(folder, *words, check=True):
    return forked("-m", "agents_tk", *words, cwd=folder, check=check)


@pytest.mark.slow
def test_the_users_agent_trains_resumes_and_is_imported_only_when_named(tmp_path):
    shutil.copy(ROOT / "examples" / "a2c.py", tmp_path / "My_Agents.py")
    own = "--agent", "My_Agents:A2C"
    command(
        tmp_path, "train", "CartPole-v1", *own, "--gae-lambda", "0.5", "--steps=512", "--out=run"
    )
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    assert (record["agent"], record["settings"]["gae_lambda"]) == ("My_Agents:A2C", 0.5)
    assert "Resuming from" in command(tmp_path, "train", "--resume", "--out=run").stdout
    assert command(tmp_path, "export", "run", *own).stdout.strip().endswith("2")

    (tmp_path / "My_Agents.py").write_text("raise SystemExit('imported')")
    assert "mean return" in command(tmp_path, "evaluate", "run", "--episodes=1").stdout
    assert RunFolder(tmp_path / "run").setup()["gae_lambda"] == 0.5
    refusal = command(tmp_path, "export", "run", check=False).stderr
    assert "--agent module:A2C" in refusal


@pytest.mark.parametrize(
    "text", ["agent = {}\nbonus_weight = 0.5", "[Run]\nAgent = {}\nBonus-Weight = 0.5"]
)
def test_a_settings_file_may_hold_its_settings(text, tmp_path):
    (path := tmp_path / "run.toml").write_text(text.format('" examples.munchausen:MunchausenDQN"'))
    recipe = Recipe.resolve(read_settings(path, {"env": "CartPole-v1"}))
    assert (recipe.agent, recipe.settings.bonus_weight) == (
        "examples.munchausen:MunchausenDQN",
        0.5,
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("examples.a2c:A2c", "has no `A2c`. Did you mean `A2C`"),
        ("examples/a2c.py:A2C", "must be `module:Class`"),
        ("examples.a2c:tf", "must be a subclass of an agent"),
        ("a2c", "or `module:Class` for your own"),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Recipe.resolve({"env": "CartPole-v1", "agent": name})


def test_a_simulator_cannot_name_code_to_import(monkeypatch):
    hello = types.SimpleNamespace(settings={"agent": "examples.a2c:A2C"})
    address = types.SimpleNamespace(first_hello=lambda check: check(hello))
    monkeypatch.setattr(client_settings, "open_address", lambda _: address)
    with pytest.raises(ValueError, match="A client cannot name the code"):
        client_settings.beneath({"env": "tcp://127.0.0.1:0"})
