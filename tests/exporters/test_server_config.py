"""The batching file that an export leaves for TF Serving."""

import re

import pytest

import exporters
from exporters.serving import server_config
from exporters.serving.server_config import batching_config, write_missing
from tests.toy_policies import Multiplier

WITHOUT_HEADING = """\
max_batch_size { value: 1024 }
batch_timeout_micros { value: 0 }
max_enqueued_batches { value: 100 }
num_batch_threads { value: 4 }
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A base folder for each batch size."""
    bases = {size: tmp_path_factory.mktemp("base") for size in (None, 1, 3)}
    for size, base in bases.items():
        exporters.PolicySaver(Multiplier(), batch_size=size).export(base)
    return bases


@pytest.fixture
def add(saved, tmp_path):
    """Gives the test's own base folder one more version, and returns its batching file's text."""

    def add(size):
        number = len(list(tmp_path.glob("[0-9]*"))) + 1
        (tmp_path / str(number)).symlink_to(saved[size] / "1")
        write_missing(tmp_path)
        return (tmp_path / server_config.BATCHING_FILE).read_text(errors="replace")

    return add


def fields(base):
    lines = (base / server_config.BATCHING_FILE).read_text().splitlines()
    pattern = r"(\w+) \{ value: (\w+) \}|(allowed_batch_sizes): (\d+)"
    pairs = [filter(None, re.fullmatch(pattern, x).groups()) for x in lines if x[0] != "#"]
    return {key: value == "true" or int(value) for key, value in pairs}


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.slow
def test_a_fixed_batch_size_gets_only_batches_of_that_size(saved, size):
    found = fields(saved[size])
    assert found["max_batch_size"] == found["allowed_batch_sizes"] == size
    assert "enable_large_batch_splitting" not in found


def test_a_large_request_is_split_and_fits_the_queue(saved):
    found = fields(saved[None])
    assert found["enable_large_batch_splitting"]
    assert "allowed_batch_sizes" not in found
    room = found["max_enqueued_batches"] * found["max_execution_batch_size"]
    assert found["max_execution_batch_size"] <= 10**6 <= found["max_batch_size"] < room


def test_the_file_follows_the_newest_version(add, caplog):
    for size, has_changed in [(None, False), (None, False), (3, True), (1, True), (None, True)]:
        caplog.clear()
        assert add(size) == batching_config(size)
        assert ("restart" in caplog.text) == has_changed


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_file_of_an_earlier_release_is_replaced(add, tmp_path, newline):
    (tmp_path / server_config.BATCHING_FILE).write_text(WITHOUT_HEADING, newline=newline)
    assert add(1) == batching_config(1)


@pytest.mark.parametrize(
    "text",
    [
        WITHOUT_HEADING.replace("1024", "32"),
        batching_config(3).replace(": 3", ": 1"),
        batching_config(None) + "# caf\xe9\n",
        batching_config(None).partition("\n")[2],
        "",
    ],
    ids=range(5),
)
def test_an_edited_file_stays(add, tmp_path, text):
    files = [tmp_path / server_config.BATCHING_FILE, tmp_path / server_config.MODELS_FILE]
    for file in files:
        file.write_text(text, encoding="latin-1")
    add(3)
    assert [file.read_text(encoding="latin-1") for file in files] == [text, text]


def test_a_damaged_version_does_not_fail_the_next_export(add, tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "saved_model.pb").write_bytes(b"not a model")
    assert add(3) == batching_config(3)
