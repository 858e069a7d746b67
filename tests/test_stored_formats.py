"""Files from earlier releases, written under another Python, still open whole."""

import json

import keras
import pytest

import exporters
from agents_tk.runs.folder import RunFolder
from tests.data.make_samples import QUESTIONS, answer, total
from tests.helpers import DATA

SAMPLES = ["version-1"]


@pytest.mark.parametrize("name", QUESTIONS)
@pytest.mark.parametrize("sample", SAMPLES)
def test_agents_and_exports_give_their_recorded_answers(sample, name):
    expected = json.loads((DATA / sample / "expected.json").read_text())[name]
    agent = keras.saving.load_model(DATA / sample / name / "agent.keras")
    for policy in (agent, exporters.load_policy(DATA / sample / name / "policy")):
        assert answer(policy, name) == pytest.approx(expected["answer"], abs=1e-5)
    assert agent.env_steps.numpy() == expected["env_steps"]
    assert total(agent.weights) == pytest.approx(expected["weight_sum"])
    assert total(agent.optimizer.variables) == pytest.approx(expected["optimizer_sum"])


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_run_continues_in_its_env_without_a_restart(sample, capsys):
    run = RunFolder(DATA / sample / "run")
    history = keras.saving.load_model(run.agent).fit(run.env(), 8, num_envs=2).history
    assert history["env_steps"] == [24]
    assert "restarted" not in capsys.readouterr().out


def test_a_newer_or_damaged_run_record_is_named(tmp_path):
    run = RunFolder(tmp_path)
    run.record.write_text('{"format_version": 99, "env": "CartPole-v1"}')
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        run.env()
    run.record.write_text('{"format_ver')
    with pytest.raises(ValueError, match=r"run\.json' is damaged"):
        run.env()
