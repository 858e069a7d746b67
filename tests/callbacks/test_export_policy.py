import json

import keras
import pytest

import agents_tk as atk
import exporters
from exporters import versions
from tests.helpers import small_agent
from tests.toy_envs import TensorCounter

ExportPolicy = atk.callbacks.ExportPolicy


@pytest.fixture(scope="module")
def agent():
    agent = small_agent("CartPole-v1")
    agent.compile(jit_compile=False, steps_per_execution=1)
    return agent


def fit(agent, epochs, *callbacks):
    """Returns the env steps before it. An epoch is one iteration of 16 steps."""
    before = int(agent.env_steps.numpy())
    agent.fit("CartPole-v1", 16 * epochs, epochs=epochs, num_envs=1, callbacks=callbacks, verbose=0)
    return before


def noted(base, key):
    folders = versions.numbered(base)
    return {n: json.loads((folders[n] / "assets/export.json").read_text())[key] for n in folders}


def test_it_exports_by_steps_and_at_the_end_and_prunes_only_its_own(tmp_path):
    agent = small_agent(TensorCounter())
    agent.export(tmp_path)
    callback = ExportPolicy(tmp_path, every_steps=32, keep=2)
    agent.fit(TensorCounter(), 80, epochs=1, num_envs=1, callbacks=[callback], verbose=0)
    assert noted(tmp_path, "env_steps") == {1: 0, 3: 64, 4: 80}
    assert noted(tmp_path, "env")[4] == "TensorCounter"


def test_it_exports_each_new_best(agent, tmp_path):
    scores = iter([5, 3, 4, 1, 2])
    scorer = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, x: x.update(cost=next(scores)))
    fit(agent, 4, scorer, ExportPolicy(tmp_path, monitor="cost", mode="min"))
    # A new callback, as after a restart, knows the best.
    fit(agent, 1, scorer, ExportPolicy(tmp_path, monitor="cost", mode="min", keep=1))
    assert noted(tmp_path, "cost") == {1: 5, 2: 3, 3: 1}
    assert noted(tmp_path, "agent")[3] == "PPO"
    assert noted(tmp_path, "versions")[3]["keras"] == keras.__version__
    fit(agent, 2, ExportPolicy(tmp_path, keep=1))
    assert list(versions.numbered(tmp_path)) == [1, 2, 3, 5]


def test_a_full_disk_costs_a_version_and_not_the_run(agent, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(exporters.saver, "write_specs", fail)
    with pytest.warns(UserWarning, match="No space left"):
        before = fit(agent, 2, ExportPolicy(tmp_path))
    assert (agent.env_steps.numpy() - before, list(tmp_path.iterdir())) == (32, [])


def test_mistakes_are_named(agent, tmp_path):
    with pytest.raises(ValueError, match="Give `fit` a `validation_env`"):
        fit(agent, 1, ExportPolicy(tmp_path, monitor="val_episode_return"))
    with pytest.raises(ValueError, match="`keep` must be"):
        ExportPolicy(tmp_path, keep=0)
    with pytest.raises(ValueError, match="Give `every_steps` or `monitor`"):
        ExportPolicy(tmp_path, every_steps=5, monitor="loss")
