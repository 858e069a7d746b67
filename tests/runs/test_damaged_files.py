"""A damaged file is read rightly, or else it is named."""

import json
import shutil

import numpy as np
import pytest

import agents_tk as atk
from agents_tk.checkpoints import folders
from agents_tk.control import client
from agents_tk.control.address import Address
from agents_tk.runs import actions, plots
from agents_tk.runs.folder import RunFolder
from agents_tk.runs.recipe import Recipe, read_settings
from tests.helpers import DATA, assert_nests_close, score

CHECKPOINT = "checkpoints/000002-step-16"
READERS = {
    "run.json": lambda run: run.recipe(),
    "settings.toml": lambda run: Recipe.resolve(read_settings(run.settings, {"env": "a"})),
    "log.csv": lambda run: plots.curves([run], "episode_return"),
    f"{CHECKPOINT}/checkpoint.json": lambda run: folders.find(run.root / CHECKPOINT),
    "control/status.json": lambda run: client.ask(run.root, "status"),
    "control/address.json": lambda run: Address.read(run.root),
}
OTHERS = None, True, -1, float("inf"), "text", [], [[1]], {}, {"foo": 1}


@pytest.fixture
def run(tmp_path):
    shutil.copytree(DATA / "version-1/run", root := tmp_path / "r", copy_function=shutil.copyfile)
    Address("here", 1, bytes(32)).write(root)
    (root / "control/status.json").write_text('{"state": "completed", "pending": {}}')
    return RunFolder(root)


def flipped(data, count):
    for place in np.random.default_rng(0).permutation(len(data))[:count]:
        yield data[:place] + bytes([data[place] ^ 0x55]) + data[place + 1 :]


def retyped(value):
    yield from OTHERS
    for key in value if isinstance(value, dict) else ():
        yield {name: x for name, x in value.items() if name != key}
        yield from (value | {key: other} for other in retyped(value[key]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", READERS)
def test_a_runs_text_files(run, name):
    data = (path := run.root / name).read_bytes()
    READERS[name](run)
    contents = [bytes(100), bytes(200_000), b"[" * 100_000, *flipped(data, 150)]
    if path.suffix == ".json":
        contents += [json.dumps(value).encode() for value in retyped(json.loads(data))]
    messages = []
    for content in contents:
        path.write_bytes(content)
        try:
            READERS[name](run)
        except (UserWarning, ValueError) as error:
            messages.append(str(error))
    assert len(messages) > len(contents) / 10
    assert [x for x in messages if path.name not in x or len(x) > 900] == []


@pytest.mark.parametrize(
    "rows", ["8,1\n16\n24,3\n", "8,1\n16,2,2\n", "16,1\n8,2\n", "8,1\nnan,2\n"]
)
def test_a_log_that_would_draw_a_wrong_curve_is_refused(run, rows):
    run.log.write_text(f"env_steps,episode_return\n{rows}")
    with pytest.raises(ValueError, match=r"log\.csv' is damaged \(line 3: .*--resume"):
        plots.curves([run], "episode_return")


def test_a_recording(tmp_path):
    whole = atk.load_episodes(source := DATA / "version-1/recording.npz")
    path, messages = tmp_path / "r.npz", []
    for content in flipped(source.read_bytes(), 400):
        path.write_bytes(content)
        try:
            episodes = atk.load_episodes(path)
        except ValueError as error:
            messages.append(str(error))
        else:
            assert_nests_close(episodes, whole, 0)
    assert {x.partition(" (")[0] for x in messages} == {f"'{path}' is damaged"}
    with np.load(source) as arrays:
        np.savez(path, **dict(arrays, lengths=arrays["lengths"] + 1))
    with pytest.raises(ValueError, match="`lengths` does not fit"):
        atk.load_episodes(path)


def test_an_exports_manifest(run):
    path = run.policy / "1/assets/export.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"versions": 3, "wrapper_stack": 3}))
    for read in (actions.describe, lambda path: score(path, None)):
        with pytest.raises(ValueError, match=r"export\.json' is damaged .* export it again"):
            read(run.policy)


def test_an_agents_file(run):
    for content in flipped(run.agent.read_bytes(), 10):
        run.agent.write_bytes(content)
        with pytest.raises(ValueError, match=r"agent\.keras' is damaged .* Use another copy"):
            actions.load_agent(run.agent)
