"""Keras's stock callbacks, each by its effect."""

import contextlib
import csv
import math

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.contract.conftest import kits
from tests.helpers import all_weights, reused_agent, same_weights
from tests.toy_envs import Bandit, TensorCounter

ITERATION = 16 * 16

# To a callback, agents differ only in whether they have replay and target networks.
pytestmark = kits("PPO", slow=["SAC"])


def as_new(kit):
    return kit.agent(make=reused_agent)


@pytest.fixture
def agent(kit):
    return as_new(kit)


class Script(keras.callbacks.Callback):
    """Logs given scores, and keeps each epoch's weights."""

    def __init__(self, *scores):
        super().__init__()
        self.scores, self.weights, self.trained = scores, [], []

    def on_epoch_end(self, epoch, logs):
        logs["score"] = self.scores[epoch]
        self.weights.append(self.model.get_weights())
        self.trained.append([weight.numpy() for weight in self.model.trainable_weights])


def fit(agent, epochs, *callbacks, env=None, **options):
    env = env or ("CartPole-v1" if agent.spec.action.categorical else "Pendulum-v1")
    steps = epochs * ITERATION
    return agent.fit(env, steps, epochs=epochs, callbacks=callbacks, verbose=0, **options).history


@pytest.mark.slow
def test_early_stopping_stops_and_restores_the_best_weights(agent):
    script = Script(1, 3, 2, 2, 9, 9)
    stopping = keras.callbacks.EarlyStopping(
        "score", mode="max", patience=2, restore_best_weights=True
    )
    assert len(fit(agent, 6, script, stopping)["loss"]) == 4
    assert same_weights(agent.get_weights(), script.weights[1])


def test_early_stopping_watches_the_validation_return(kit, agent):
    def paid():
        return Bandit(spaces.Box(-0.1, 0.1, agent.spec.observation.shape), action_space, length=3)

    action_space = gymnasium.make(kit.env).action_space
    stopping = keras.callbacks.EarlyStopping("val_episode_return", mode="max", patience=1)
    history = fit(agent, 5, stopping, validation_env=paid, validation_episodes=2)
    assert history["val_episode_return"] == [3, 3]


@pytest.mark.parametrize("name", ["best.keras", "best.weights.h5"])
def test_model_checkpoint_keeps_the_best(kit, agent, tmp_path, name):
    script, path = Script(1, 3, 2), tmp_path / name
    checkpoint = keras.callbacks.ModelCheckpoint(
        path, "score", mode="max", save_best_only=True, save_weights_only=name.endswith("h5")
    )
    fit(agent, 3, script, checkpoint)
    assert not same_weights(agent.get_weights(), script.weights[1])
    (loaded := kit.agent()).load_weights(path)
    assert same_weights(loaded.get_weights(), script.weights[1])


def test_model_checkpoint_saves_every_few_iterations(kit, agent, tmp_path):
    pattern = str(tmp_path / "{batch}.weights.h5")
    checkpoint = keras.callbacks.ModelCheckpoint(pattern, save_weights_only=True, save_freq=3)
    agent.fit(kit.env, 9 * ITERATION, epochs=1, callbacks=[checkpoint], verbose=0)
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == ["3", "6", "9"]


def test_reduce_on_plateau_reaches_the_traced_program(agent):
    script = Script(2, 1, 1)
    fit(agent, 3, script, keras.callbacks.ReduceLROnPlateau("score", 0.0, 1, mode="max"))
    assert not same_weights(script.trained[0], script.trained[1])
    assert same_weights(script.trained[1], script.trained[2])


def test_learning_rate_scheduler_reaches_the_traced_program(agent):
    script = Script(0, 0, 0)
    rates = [0.5**10, 0.0, 0.5**9]
    history = fit(agent, 3, script, keras.callbacks.LearningRateScheduler(lambda e, _: rates[e]))
    assert history["learning_rate"] == rates
    assert same_weights(script.trained[0], script.trained[1])
    assert not same_weights(script.trained[1], script.trained[2])
    assert agent.train_function.experimental_get_tracing_count() == 1


def test_tensorboard_gets_scalars_and_histograms(kit, agent, tmp_path):
    board = keras.callbacks.TensorBoard(str(tmp_path), histogram_freq=1, update_freq="batch")
    history = fit(agent, 2, board, validation_env=kit.env, validation_episodes=2)

    def read(folder):
        return EventAccumulator(str(tmp_path / folder), {"tensors": 0}).Reload()

    for folder, key in [("train", "episode_return"), ("validation", "val_episode_return")]:
        events = read(folder).Tensors("epoch_episode_return")
        values = [np.frombuffer(e.tensor_proto.tensor_content, np.float32)[0] for e in events]
        assert values == pytest.approx(history[key])
    assert any("kernel" in tag for tag in read("train").Tags()["tensors"])


@pytest.mark.slow
def test_csv_logger_has_every_column_before_any_episode_ends(kit, tmp_path):
    env = TensorCounter(length=20, action_space=kit.action_space)
    agent = kit.agent(env)
    fit(agent, 2, keras.callbacks.CSVLogger(tmp_path / "log.csv"), env=env)
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [float(row["episode_return"]) for row in rows] == [-math.inf, 20]
    assert [float(row["env_steps"]) for row in rows] == [256, 512]
    assert {"loss", "episode_length", "steps_per_second", *agent.log_names()} <= rows[0].keys()


@pytest.mark.slow
def test_backup_and_restore_resumes_at_the_interrupted_epoch(kit, agent, tmp_path):
    def interrupt(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    backup, restored = str(tmp_path / "backup"), []
    with pytest.raises(KeyboardInterrupt):
        fit(
            agent,
            4,
            keras.callbacks.BackupAndRestore(backup),
            keras.callbacks.LambdaCallback(interrupt),
        )
    interrupted, second = all_weights(agent), as_new(kit)
    record = keras.callbacks.LambdaCallback(lambda *_: restored.append(all_weights(second)))
    history = fit(second, 4, keras.callbacks.BackupAndRestore(backup), record)
    assert history["env_steps"] == [3 * ITERATION, 4 * ITERATION]
    assert same_weights(restored[0], interrupted)
    assert len(fit(second, 2)["loss"]) == 2


@pytest.mark.parametrize("raise_error", [False, True])
def test_terminate_on_nan_stops_in_the_iteration_that_diverged(kit, agent, raise_error):
    # The last bias belongs to a network of values, so the actions stay finite.
    bias = [weight for weight in agent.trainable_weights if weight.name == "bias"][-1]
    poison = keras.callbacks.LambdaCallback(lambda epoch, _: epoch and bias.assign(bias * np.nan))
    callbacks = [poison, keras.callbacks.TerminateOnNaN(raise_error=raise_error)]
    with pytest.raises(RuntimeError, match="NaN") if raise_error else contextlib.nullcontext():
        agent.fit(
            kit.env,
            12 * ITERATION,
            epochs=3,
            validation_env=kit.env,
            callbacks=callbacks,
            verbose=0,
        )
    assert agent.env_steps.numpy() == 5 * ITERATION
