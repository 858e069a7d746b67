import zipfile

import keras
import pytest
from keras import layers

import agents_tk as atk
from tests.helpers import all_weights, python, same_weights, small_agent

ENV = "CartPoleNoVelocity-v1"
CONTINUE = """
import sys
import agents_tk
import keras

agent = keras.saving.load_model(sys.argv[1])
agent.fit(sys.argv[2], steps=512)
agent.save(sys.argv[1])
"""


def test_a_new_process_continues_bit_for_bit(tmp_path):
    encoder = keras.Sequential([layers.Dense(8), layers.Dropout(0.2)])
    agent = small_agent(ENV, xla=True, recurrent="gru", encoder=encoder)
    agent.fit(ENV, 512, verbose=0)
    agent.save(tmp_path / "agent.keras")
    agent.fit(ENV, 512, verbose=0)
    assert "restarted" not in python("-c", CONTINUE, tmp_path / "agent.keras", ENV).stdout
    resumed = keras.saving.load_model(tmp_path / "agent.keras")
    assert resumed.env_steps.numpy() == 1024
    assert same_weights(all_weights(agent), all_weights(resumed))


def test_settings_and_compile_options_round_trip(tmp_path):
    agent = atk.PPO(ENV, hidden_units=[8], recurrent="lstm", target_kl=0.1, name="mine")
    agent.compile("sgd", jit_compile=False, steps_per_execution=3)
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    assert (loaded.name, loaded.seed, loaded.settings) == ("mine", agent.seed, agent.settings)
    assert (loaded.jit_compile, loaded.steps_per_execution) == (False, 3)
    assert isinstance(loaded.optimizer, keras.optimizers.SGD)


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError("No space left on device")

    agent, path = small_agent(ENV), tmp_path / "agent.keras"
    agent.save(path)
    earlier = path.read_bytes()
    monkeypatch.setattr(zipfile.ZipFile, "open", fail)
    with pytest.raises(OSError, match="No space left"):
        agent.save(path)
    with pytest.raises(FileExistsError):
        agent.save(path, overwrite=False)
    with pytest.raises(ValueError, match="use `export`"):
        agent.save(tmp_path / "model")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == earlier


def test_a_file_cut_short_is_named(tmp_path):
    path = tmp_path / "short.keras"
    small_agent(ENV).save(path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match=r"short\.keras"):
        keras.saving.load_model(path)


def test_a_newer_format_asks_for_an_upgrade():
    config = small_agent(ENV).get_config() | {"format_version": 99}
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        atk.PPO.from_config(config)
