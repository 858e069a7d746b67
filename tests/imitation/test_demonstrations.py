"""Recordings, and every other form of demonstration."""

import gymnasium
import minari
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import agents_tk as atk
from agents_tk.recordings.demonstrations import read_demonstrations
from tests.helpers import assert_nests_close, same_weights, small_agent
from tests.toy_envs import Vault

SPEC = atk.EnvSpec.from_spaces(
    spaces.Dict(place=spaces.Box(-1, 1, (2,)), room=spaces.Discrete(3)),
    spaces.Dict(door=spaces.Discrete(2, start=5), force=spaces.Box(0, 2, (1,))),
    masked=True,
)


def episode(**changes):
    parts = {
        "place": np.zeros((4, 2)),
        "room": [0, 1, 2, 0],
        "door": [5, 6, 5],
        "force": [[0.0], [1.0], [2.0]],
        "action_masks": np.ones((4, 2), bool),
    } | changes
    return {
        "observations": {key: parts[key] for key in ("place", "room")},
        "actions": {key: parts[key] for key in ("door", "force")},
        "action_masks": parts["action_masks"],
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"place": np.zeros((4, 3))}, r": `observations/place` must have shape \(steps, 2\)"),
        ({"force": [0.0, 1.0, 2.0]}, r": `actions/force` must have shape \(steps, 1\)"),
        ({"door": [5.0, 6.0, 5.0]}, ": `actions/door` must have a dtype like int64.*float64"),
        ({"force": [[0], [1], [2]]}, ": `actions/force` must have a dtype like float32"),
        ({"room": list("abca")}, ": `observations/room` must be an array of numbers"),
        ({"door": [5, 6, 0]}, ", step 2: `actions/door` must be .*Received: 0"),
        (
            {"force": [[0.0], [2.1], [2.0]]},
            ", step 1: `actions/force` must be .*Received: 2.*units",
        ),
        ({"force": [[np.nan], [0], [0]]}, ", step 0: `actions/force` must be finite"),
        ({"room": [0, 1, 3, 0]}, ", step 2: `observations/room` must be .*Received: 3"),
        ({"room": [0, 1]}, ": The parts of `observations` must be equally long"),
        ({"door": [5], "force": [[0.0]]}, ": `actions` has 1 steps, so `observations` must"),
        ({"action_masks": None}, ": `action_masks` is missing"),
        ({"action_masks": np.ones((4, 3), bool)}, r".*`action_masks` must have shape \(2,\)"),
        ({"action_masks": [[1, 0]] * 4}, ", step 1: `actions` has a choice that `action_masks`"),
    ],
)
def test_a_misfit_is_refused_by_episode_and_field(changes, message):
    with pytest.raises(ValueError, match=f"^Episode 2{message}"):
        read_demonstrations([episode(), episode(), episode(**changes)], SPEC)


def test_a_refusal_comes_before_any_change():
    agent = small_agent(SPEC)
    before = agent.get_weights()
    for given, error, message in [
        ([episode(), episode(door=[5, 6, 7])], ValueError, "Episode 1, step 2"),
        ([], ValueError, "holds no episode"),
        ([{"obs": 1}], ValueError, r"Episode 0: It must be .* the keys \['obs'\]"),
        (np.zeros(3), TypeError, "must be a recording's path"),
        (tf.data.Dataset.range(2).repeat(), ValueError, "never ends"),
        ("nowhere.npz", FileNotFoundError, "no recording at 'nowhere.npz'"),
    ]:
        with pytest.raises(error, match=message):
            atk.imitate(agent, given)
    assert same_weights(before, agent.get_weights())


def test_arrays_and_datasets_of_steps_or_episodes_read_alike():
    whole = tf.nest.map_structure(
        lambda x: x[:3], episode(room=np.arange(4) % 3, door=np.full(3, 5), force=np.ones((3, 1)))
    )
    expected = read_demonstrations(whole, SPEC)
    steps = tf.data.Dataset.from_tensor_slices(whole)
    for form in ([whole], iter([whole]), steps, steps.batch(3)):
        assert_nests_close(read_demonstrations(form, SPEC), expected)
    triple = whole["observations"], whole["actions"], whole["action_masks"]
    assert_nests_close(read_demonstrations(triple, SPEC), expected)


def test_what_would_be_ignored_is_refused_in_every_form():
    spec = atk.EnvSpec.from_spaces(spaces.Box(-1, 1, (1,)), spaces.Discrete(2))
    plain = {"observations": np.zeros((4, 1)), "actions": np.zeros(4, int)}
    for given, message in [
        (plain | {"sample_weight": np.ones(4)}, r"\['sample_weight'\] would be ignored.*Remove"),
        (plain | {"action_mask": np.ones((4, 2))}, "Did you mean `action_masks`"),
        (plain | {"action_masks": np.ones((4, 2))}, "takes no masks. Leave it out"),
        ((*plain.values(), np.ones(4)), "third item, would be ignored"),
    ]:
        steps = tf.data.Dataset.from_tensor_slices(given)
        for form in (given, [given], steps, steps.batch(2)):
            with pytest.raises(ValueError, match=f"^Episode 0: .*{message}"):
                read_demonstrations(form, spec)


def test_episodes_that_lie_end_to_end_are_cut_apart():
    spec = atk.EnvSpec.from_spaces(spaces.Discrete(9), spaces.Discrete(2))
    given = {"observations": np.arange(6), "actions": np.zeros(6, int), "rewards": np.ones(6)}
    given |= {"terminations": np.arange(6) == 1, "truncations": np.isin(np.arange(6), [2, 5])}
    for form in (given, tf.data.Dataset.from_tensor_slices(given)):
        found = [x.steps for x in read_demonstrations(form, spec)]
        assert [x.observation.tolist() for x in found] == [[0, 1], [2], [3, 4, 5]]
        assert [x.first.tolist() for x in found] == [[1, 0], [1], [1, 0, 0]]
    with pytest.raises(ValueError, match=r"`truncations` must have shape \(6,\)"):
        read_demonstrations(given | {"truncations": [True]}, spec)


def test_a_recording_holds_each_episode_as_the_env_played_it(vault_expert, tmp_path):
    path = tmp_path / "vault.npz"
    assert atk.evaluate(vault_expert, Vault, episodes=19, record=path)["episode_return"] == 2
    episodes = atk.load_episodes(path)
    assert len(episodes) == len(read_demonstrations(episodes, vault_expert.spec)) == 19
    observation, info = (env := Vault()).reset(seed=12)
    for step in range(5):
        seen = tf.nest.map_structure(lambda x, i=step: x[i], episodes[12]["observations"])
        assert np.hstack(tf.nest.flatten(seen)) == pytest.approx(
            np.hstack(tf.nest.flatten(observation))
        )
        assert episodes[12]["action_masks"][step].tolist() == info["action_mask"].tolist()
        if step < 4:
            action = {key: rows[step] for key, rows in episodes[12]["actions"].items()}
            observation, *results, info = env.step(action)
            fields = "rewards", "terminations", "truncations"
            assert [episodes[12][field][step] for field in fields] == results

    with pytest.raises(FileExistsError, match="another name"):
        atk.evaluate(vault_expert, Vault, record=path)
    with pytest.raises(
        ValueError, match=r"Episode 0 of '.*vault.npz': `observations` must be a dict"
    ):
        read_demonstrations([path], SPEC)
    with np.load(path) as arrays:
        np.savez(tmp_path / "newer.npz", **dict(arrays, header='{"format_version": 99}'))
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        atk.load_episodes(tmp_path / "newer.npz")
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match="is damaged"):
        atk.load_episodes(path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_by_its_id_or_as_an_object(vault_expert, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    atk.evaluate(vault_expert, Vault, episodes=3, record=(path := tmp_path / "vault.npz"))
    buffers = [
        EpisodeBuffer(infos={"action_mask": x.pop("action_masks")}, **x)
        for x in atk.load_episodes(path)
    ]
    own = {"observation_space": Vault.observation_space, "action_space": Vault.action_space}
    dataset = minari.create_dataset_from_buffers("vault/expert-v0", buffers, **own)
    spec = atk.EnvSpec.from_spaces(**own, masked=True)
    for source in (dataset, "vault/expert-v0"):
        assert_nests_close(read_demonstrations(source, spec), read_demonstrations(path, spec))
        assert atk.read_dataset(source).spec == atk.read_dataset(path).spec
        np.testing.assert_equal(atk.read_dataset(source).steps, atk.read_dataset(path).steps)
    cartpole = gymnasium.make("CartPole-v1")
    with pytest.raises(ValueError, match="Episode 0 of 'vault/expert-v0': `observations`"):
        atk.imitate(small_agent(cartpole), "vault/expert-v0")
