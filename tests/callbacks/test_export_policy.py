import contextlib
import json
import math

import keras
import pytest
import tensorflow as tf

import agents_tk as atk
from agents_tk.callbacks import export_policy
from exporters.formats import versions
from exporters.formats.manifest import read_manifest, write_manifest
from tests.helpers import small_agent, stub_agent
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


@pytest.mark.slow
def test_it_exports_by_steps_and_at_the_end_and_prunes_only_its_own(tmp_path):
    agent = stub_agent(TensorCounter())
    agent.export(tmp_path)
    callback = ExportPolicy(tmp_path, every_steps=32, keep=2)
    agent.fit(TensorCounter(), 80, epochs=1, num_envs=1, callbacks=[callback], verbose=0)
    assert noted(tmp_path, "env_steps") == {1: 0, 3: 64, 4: 80}
    assert noted(tmp_path, "env")[4] == "TensorCounter"


@pytest.mark.slow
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


def scored(*scores, name="score"):
    scores = iter(scores)
    return keras.callbacks.LambdaCallback(on_epoch_end=lambda _, x: x.update({name: next(scores)}))


def place(base, number, **record):
    """Another writer's version, of which only the manifest matters here."""
    (folder := base / str(number)).mkdir()
    write_manifest(folder, record)


@pytest.fixture
def quick(monkeypatch):
    """Exports are only a manifest. The returned list holds the errors of the next ones."""
    errors = []

    def export(agent, base, notes, *_, **__):
        if errors and (error := errors.pop(0)):
            raise error
        record = {"agent": "PPO", "env": "CartPole-v1", "env_steps": agent.env_steps.numpy()}
        return str(versions.publish(base, lambda folder: write_manifest(folder, record | notes)))

    monkeypatch.setattr(atk.PPO, "export_version", export)
    monkeypatch.setattr(atk.PPO, "make_saver", lambda *_, **__: None)
    return errors


def test_the_best_is_the_folders_and_only_its_own_are_pruned(agent, tmp_path, quick):
    mark = {"exported_by": "ExportPolicy(every_steps=None, monitor='score')"}
    place(tmp_path, 1, score=500, seed=1, agent="PPO", env="CartPole-v1", **mark)
    place(tmp_path, 2, score=math.nan)
    place(tmp_path, 3, score=71, seed=0, agent="DQN", env="CartPole-v1", **mark)
    fit(
        agent,
        5,
        scored(100, 500, math.inf, 501, 502),
        ExportPolicy(tmp_path, monitor="score", keep=1),
    )
    scores = noted(tmp_path, "score")
    assert (list(scores), scores[5]) == ([1, 2, 3, 5], 502)


def test_a_better_version_that_lands_while_it_waits_its_turn_stays_live(
    agent, tmp_path, quick, monkeypatch
):
    def overtaken(folder):
        place(tmp_path, 1, score=9)
        return contextlib.nullcontext()

    monkeypatch.setattr(export_policy, "locked", overtaken)
    fit(agent, 1, scored(5), ExportPolicy(tmp_path, monitor="score"))
    assert noted(tmp_path, "score") == {1: 9}


@pytest.mark.parametrize("record", [{"env_steps": 9}, {"env_steps": 9, "cost": 1}, {}])
def test_a_live_version_with_no_such_score_needs_a_baseline(agent, tmp_path, quick, record):
    place(tmp_path, 1, **record)
    before = agent.env_steps.numpy()
    with pytest.raises(ValueError, match=r"no score by 'score'.*`baseline`"):
        fit(agent, 1, scored(1), ExportPolicy(tmp_path, monitor="score"))
    assert agent.env_steps.numpy() == before
    fit(agent, 2, scored(3, 4), ExportPolicy(tmp_path, monitor="score", baseline=3, keep=1))
    assert list(versions.numbered(tmp_path)) == [1, 2]
    assert read_manifest(tmp_path / "2")["score"] == 4


def test_an_untrained_version_needs_no_baseline(agent, tmp_path, quick):
    place(tmp_path, 1, is_untrained=True)
    fit(agent, 1, scored(1), ExportPolicy(tmp_path, monitor="score"))
    assert list(versions.numbered(tmp_path)) == [1, 2]


FULL = OSError("No space"), tf.errors.ResourceExhaustedError(None, None, "No space")
MODES = {}, {"every_steps": 16}, {"monitor": "score"}


@pytest.mark.parametrize("error", [*FULL, ValueError("No space")])
@pytest.mark.parametrize("options", MODES)
def test_a_failure_costs_a_version_unless_it_is_the_last(agent, tmp_path, quick, error, options):
    quick += [error, None]
    with pytest.warns(UserWarning, match="No space"):
        before = fit(agent, 2, scored(1, 2), ExportPolicy(tmp_path, **options))
    assert noted(tmp_path, "env_steps") == {1: before + 32}
    quick += [error, error]
    raised = ValueError if isinstance(error, ValueError) else OSError
    with pytest.warns(UserWarning, match="No space"), pytest.raises(raised, match="No space"):
        fit(agent, 1, scored(3), ExportPolicy(tmp_path, **options))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "versions.json"]


def test_a_finished_run_makes_up_for_its_last_export_once(agent, tmp_path, quick):
    fit(agent, 1)
    for _ in range(2):
        options = {"num_envs": 1, "initial_step": 16, "verbose": 0}
        agent.fit("CartPole-v1", 16, callbacks=[ExportPolicy(tmp_path)], **options)
    assert noted(tmp_path, "env_steps") == {1: agent.env_steps.numpy()}


def test_mistakes_are_named(agent, tmp_path):
    with pytest.raises(ValueError, match="Give `fit` a `validation_env`"):
        fit(agent, 1, ExportPolicy(tmp_path, monitor="val_episode_return"))
    with pytest.raises(ValueError, match="give the `monitor`"):
        ExportPolicy(tmp_path, baseline=1)
    with pytest.raises(ValueError, match="`keep` must be"):
        ExportPolicy(tmp_path, keep=0)
    with pytest.raises(ValueError, match="Give `every_steps` or `monitor`"):
        ExportPolicy(tmp_path, every_steps=5, monitor="loss")


def test_a_live_clone_is_no_placeholder(tmp_path):
    clone = small_agent("CartPole-v1")
    atk.imitate(clone, ([[0.0] * 4] * 4, [0] * 4), epochs=1, verbose=0)
    clone.export(tmp_path)
    best = atk.callbacks.ExportPolicy(tmp_path, monitor="episode_return")
    with pytest.raises(ValueError, match="has no score by"):
        clone.fit("CartPole-v1", 16, callbacks=[best], verbose=0)
