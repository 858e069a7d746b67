import shutil

import keras
import pytest
from keras import layers

import agents_tk as atk
from tests.contract.conftest import KINDS, Kit
from tests.forking import forked
from tests.helpers import all_weights, same_weights

CONTINUE = """
import pathlib, sys
import agents_tk as atk

for folder in pathlib.Path(sys.argv[1]).iterdir():
    agent = atk.CheckpointManager(folder).load_checkpoint()
    agent.fit(agent.env_name, steps=512, epochs=2)
    agent.save(folder / "later.keras")
"""


@pytest.fixture(scope="module")
def continued(tmp_path_factory):
    """Each agent trains for 2N steps here. A new process takes over its checkpoint after N."""
    folder, agents = tmp_path_factory.mktemp("continued"), {}
    for kit in map(Kit, KINDS):
        options = {"prioritized": True, "n_step": 3, "replay_capacity": 400} if kit.replays else {}
        if kit.kind in ("PPO", "DQN"):
            encoder = keras.Sequential([layers.Dense(8), layers.Dropout(0.2)])
            options |= {"recurrent": "gru", "recurrent_units": 4, "encoder": encoder}
        rate = atk.schedules.OneCycle(0.01, 1024)
        agents[kit.kind] = agent = kit.agent(xla=True, learning_rate=rate, **options)
        agent.set_parameter("discount", 0.9)
        checkpoint = atk.callbacks.Checkpoint(folder / kit.kind, every_steps=512)
        agent.fit(kit.env, 1024, epochs=1, callbacks=[checkpoint], verbose=0)
        shutil.rmtree(folder / kit.kind / "000002-step-1024")
    result = forked("-c", CONTINUE, folder)
    assert "restarted" not in result.stdout + result.stderr
    return folder, agents


def test_n_steps_a_new_process_and_n_more_equal_2n_bit_for_bit(continued, kit):
    folder, agents = continued
    resumed = keras.saving.load_model(folder / kit.kind / "later.keras")
    assert resumed.env_steps.numpy() == 1024
    assert same_weights(all_weights(resumed), all_weights(agents[kit.kind]))


def test_hot_settings_change_training_with_no_new_trace(continued, kit):
    agent = continued[1][kit.kind]
    before, traced = [weight.numpy() for weight in agent.trainable_weights], agent.train_function
    for name, row in agent.list_parameters().items():
        if row["class"] == "hot" and name != "temperature":
            agent.set_parameter(name, 0 if name == "learning_rate" else 0.5)
    agent.fit(kit.env, 256, verbose=0)
    assert same_weights(before, agent.trainable_weights)
    agent.set_parameter("learning_rate", 0.01)
    agent.fit(kit.env, 256, verbose=0)
    assert not same_weights(before, agent.trainable_weights)
    assert (agent.train_function is traced, traced.experimental_get_tracing_count()) == (True, 1)


def test_a_keras_file_continues_all_but_replay_and_says_so(kit, tmp_path, capsys, recwarn):
    agent = kit.agent()
    agent.fit(kit.env, 256, verbose=0)
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    for one in (agent, loaded):
        one.fit(kit.env, 256)
    assert "episodes in progress" not in capsys.readouterr().out
    assert any("Replay has restarted empty" in str(x.message) for x in recwarn) == kit.replays
    assert same_weights(all_weights(agent), all_weights(loaded)) != kit.replays


def test_settings_and_compile_options_round_trip(kit, tmp_path):
    agent = kit.agent(seed=None, hidden_units=[8], recurrent="lstm", discount=0.5, name="mine")
    agent.compile("sgd", jit_compile=False, steps_per_execution=3)
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    assert (loaded.name, loaded.seed, loaded.settings) == ("mine", agent.seed, agent.settings)
    assert (loaded.jit_compile, loaded.steps_per_execution) == (False, 3)
    assert isinstance(loaded.optimizer, keras.optimizers.SGD)


def test_a_frozen_layer_stays_frozen_and_the_optimizer_is_kept(kit, tmp_path):
    agent = kit.agent(recurrent="gru", recurrent_units=2)
    agent.policy.memory.trainable, before = False, agent.policy.memory.get_weights()
    agent.fit(kit.env, 1, verbose=0)
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    assert same_weights(before, loaded.policy.memory.get_weights())
    assert loaded.policy.memory.trainable_weights == []
    assert same_weights(all_weights(agent), all_weights(loaded))
