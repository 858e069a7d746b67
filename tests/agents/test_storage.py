import zipfile

import keras
import pytest

import agents_tk as atk
from tests.helpers import small_agent

ENV = "CartPole-v1"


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
