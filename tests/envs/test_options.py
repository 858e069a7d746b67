"""`env_options`: how they reach an env, and how they are recorded and used again."""

import functools

import gymnasium
import keras
import numpy as np
import pytest

import agents_tk as atk
import exporters
from agents_tk.core.env_arguments import parse_option
from agents_tk.envs.options import EnvRecord, with_options
from agents_tk.envs.source import EnvSource
from agents_tk.runs import config_file, training
from agents_tk.runs.folder import RunFolder
from agents_tk.runs.recipe import KEYS, Recipe, read_settings
from tests.helpers import same_weights, stub_agent
from tests.toy_envs import Counter


def length(policy, env, **options):
    return atk.evaluate(policy, env, episodes=2, verbose=0, **options)["episode_length"]


@pytest.mark.slow
def test_options_stay_with_the_agent_its_file_and_its_export(tmp_path):
    agent = stub_agent(Counter, env_options={"length": 7})
    logs = agent.fit(Counter, 32, num_envs=2, validation_env=Counter, verbose=0).history
    assert logs["episode_length"] == logs["val_episode_length"] == [7]
    assert agent.collect(Counter, 14, num_envs=2).transitions.terminated.numpy().sum() == 2
    logs = agent.fit(Counter, 32, env_options={"length": 5}, validation_env=Counter).history
    assert logs["episode_length"] == logs["val_episode_length"] == [5]
    agent.save(tmp_path / "a.keras")
    export = exporters.load_policy(agent.export(tmp_path / "policy"))
    for policy in (agent, keras.saving.load_model(tmp_path / "a.keras"), export):
        assert length(policy, Counter) == length(policy, "tests.toy_envs:Counter") == 5
        assert length(policy, Counter, env_options={}) == 3
        assert length(policy, Counter(9)) == length(policy, lambda: Counter(9)) == 9
        assert length(policy, functools.partial(Counter, length=8)) == 8


def test_an_id_takes_them_and_a_twin_makes_way():
    with EnvSource(with_options("Pendulum-v1", {"g": 3.0, "max_episode_steps": 4})) as source:
        assert (source.name, source.env.unwrapped.g, source.twin_of) == ("Pendulum-v1", 3, None)
    options = {"layout": ["S......G"], "max_episode_steps": 4}
    assert length(lambda _: 1, "GridWorld-v0", env_options=options) == 4


def test_another_env_never_has_its_own_choice_overridden_in_silence():
    def record(env, **options):
        return EnvRecord.of("training", with_options(env, options))

    def held_out(length=8):
        return Counter(length)

    counter = record(Counter, length=5)
    assert counter.options_for(lambda length: Counter(length)) == {"length": 5}
    assert counter.options_for(held_out, {"length": 8}) == {"length": 8}
    assert record(held_out, length=5).options_for(held_out) == {"length": 5}
    for other in (held_out, lambda **options: Counter(8, **options)):
        with pytest.raises(ValueError, match="trained on training with length=5, and"):
            counter.options_for(other)
    lake = record("gymnasium:FrozenLake-v1", map_name="8x8")
    assert lake.options_for("FrozenLake-v1") == {"map_name": "8x8"}
    assert lake.options_for("FrozenLake8x8-v1") == {}


@pytest.mark.slow
def test_a_checkpoint_keeps_them_and_an_instance_only_if_it_has_them(tmp_path):
    agent = stub_agent("FrozenLake-v1", env_options=(options := {"is_slippery": False}))
    agent.collect(gymnasium.make("FrozenLake-v1", **options), 1)
    (manager := atk.CheckpointManager(tmp_path)).save_checkpoint(agent)
    with pytest.warns(UserWarning, match="They are dropped"):
        agent.collect(gymnasium.make("FrozenLake-v1"), 1)
    assert agent.env_options == {}
    assert manager.load_checkpoint(agent).env_options == options
    other, resuming = stub_agent("FrozenLake-v1"), atk.callbacks.Checkpoint(tmp_path)
    with pytest.warns(UserWarning, match="was trained with the `env_options`"):
        other.fit("FrozenLake-v1", 1, callbacks=[resuming], verbose=0)
    assert other.env_options == {}


def test_an_env_cannot_change_the_options_of_the_next():
    env = with_options(lambda days: Counter(days.pop()), {"days": [1, 2]})
    assert [env().length, env().length] == [2, 2]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (
            "FrozenLake-v1",
            {"is_slipery": False},
            "no option `is_slipery`. Did you mean `is_slippery`",
        ),
        (Counter, {"lenght": 3}, "Counter has no option `lenght`. Did you mean `length`"),
        ("GridWorld-v0", {"layuot": []}, "Did you mean `layout`"),
        ("FrozenLake-v1", {"is_slippery": "false"}, "`is_slippery` is the text 'false'"),
        (Counter(), {"length": 3}, "give its id, its class or a function"),
        (Counter, {"length": np.ones(2)}, r"env_options\['length'\]` is recorded"),
        (Counter, ["length"], "must be a dict"),
        (functools.partial(Counter, length=2), {"length": 3}, "set by the `partial` too"),
    ],
)
def test_a_bad_option_is_named(env, options, message):
    with pytest.raises(ValueError, match=message):
        atk.PPO(env, env_options=options)


def test_values_are_read_as_people_type_them():
    typed = {"3": 3, "1e3": 1e3, "FALSE": False, "None": None, "none": "none", "8x8": "8x8"}
    typed |= {"1,2": [1, 2], "[true]": [True], "'12'": "12", "007": "007", "1-2": "1-2", "": ""}
    for text, value in typed.items():
        assert repr(parse_option(text)) == repr(value)


def test_a_run_keeps_them_as_written_and_flags_join_the_files(tmp_path):
    (file := tmp_path / "a.toml").write_text(
        'env = "a:b"\n[Env-Options]\nSeed = 1\nagent = "x"\ncap = "None"\nmode = "none"\n'
        '[info_keys]\ncosts.holding = "Sum"\n'
    )
    recipe = Recipe.resolve(read_settings(file, {"env_options": {"Seed": 2}}))
    assert recipe.env_options == {"Seed": 2, "agent": "x", "cap": None, "mode": "none"}
    assert recipe.info_keys == {"costs/holding": "sum"}
    (run := RunFolder(tmp_path)).save_recipe(recipe)
    assert run.recipe() == Recipe.resolve(config_file.read(run.settings, KEYS)) == recipe
    assert recipe.resumed({"env_options": {"Seed": 2}}) == recipe
    with pytest.raises(ValueError, match="cannot resume"):
        recipe.resumed({"env_options": {"Seed": 3}})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"monitor": "val_info/a", "validation_episodes": 0}, "needs validation"),
        ({"monitor": "info/Cost"}, "Add --info-key Cost=last"),
        ({"monitor": "cost", "info_keys": {"cost": "sum"}}, "Did you mean `info/cost`"),
        ({"info_keys": {"cost": "summ"}}, "'cost' must be summed up by .* Did you mean `sum`"),
    ],
)
def test_a_run_refuses_a_figure_that_it_could_not_log(values, message):
    with pytest.raises(ValueError, match=message):
        Recipe.resolve({"env": "a:b"} | values)


def test_from_preset_makes_what_the_command_would():
    ours = atk.DQN.from_preset("CartPole-v1", seed=3, discount=0.9)
    values = {"env": "CartPole-v1", "agent": "dqn", "seed": 3, "discount": 0.9}
    theirs = training.make_agent(Recipe.resolve(values))
    # The command's one `fit` anneals just as this schedule does.
    rate, arguments = ours.settings.learning_rate, ours.get_config()["arguments"]
    assert arguments | {"learning_rate": 1e-3} == theirs.get_config()["arguments"]
    assert [float(rate(x)) for x in (0, 50_000)] == pytest.approx([1e-3, 0])
    assert same_weights(ours.get_weights(), theirs.get_weights())
    assert (ours.planned_steps, ours.settings.n_step) == (50_000, 5)
    short = atk.PPO.from_preset("tictactoe", steps=1000)
    assert float(short.settings.learning_rate(500)) == pytest.approx(1e-3)
    assert short.train_state.num_envs == 256
