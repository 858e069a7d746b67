import functools
import shutil

import keras
import pytest
from keras import layers

import agents_tk as atk
from tests.contract.conftest import Kit, assert_fit_for_a_gpu, kits
from tests.forking import forked
from tests.helpers import all_weights, same_weights

CONTINUE = """
import pathlib, sys
import agents_tk as atk

for folder in map(pathlib.Path, sys.argv[1:]):
    agent = atk.CheckpointManager(folder).load_checkpoint()
    agent.fit(agent.env_name, steps=512, epochs=2)
    agent.save(folder / "later.keras")
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Gives an agent that has taken 2N steps, its weights then, and its checkpoint after N."""

    @functools.cache
    def train(kind):
        kit, folder = Kit(kind), tmp_path_factory.mktemp(kind)
        options = {"prioritized": True, "n_step": 3, "replay_capacity": 400} if kit.replays else {}
        if kind == "PPO":
            options["encoder"] = keras.Sequential([layers.Dense(8), layers.Dropout(0.2)])
        if memory := {"PPO": "gru", "DQN": "lstm"}.get(kind):
            options |= {"recurrent": memory, "recurrent_units": 4}
        # GridWorld has masks.
        env = "GridWorld-v0" if kind in ("DQN", "PQN") else kit.env
        xla = "auto" if kind in ("PPO", "DQN", "SAC") else False
        agent = kit.agent(env, xla=xla, learning_rate=atk.schedules.OneCycle(0.01, 1024), **options)
        agent.set_parameter("discount", 0.9)
        checkpoint = atk.callbacks.Checkpoint(folder, every_steps=512)
        agent.fit(env, 1024, epochs=1, callbacks=[checkpoint], verbose=0)
        shutil.rmtree(folder / "000002-step-1024")
        return agent, all_weights(agent), folder

    return train


@kits(slow=["PPO", "DQN", "SAC"])
def test_the_compiled_program_is_one_xla_computation_fit_for_a_gpu(trained, kit):
    assert_fit_for_a_gpu(trained(kit.kind)[0])


@pytest.mark.slow
def test_n_steps_a_new_process_and_n_more_equal_2n_bit_for_bit(trained, tmp_path):
    kinds = "PPO", "DQN"
    folders = [shutil.copytree(trained(kind)[2], tmp_path / kind) for kind in kinds]
    result = forked("-c", CONTINUE, *folders)
    assert "restarted" not in result.stdout + result.stderr
    for kind, folder in zip(kinds, folders, strict=True):
        resumed = keras.saving.load_model(folder / "later.keras")
        assert resumed.env_steps.numpy() == 1024
        assert same_weights(all_weights(resumed), trained(kind)[1])


@kits(slow=["IMPALA", "PQN", "SAC", "TD3"])
def test_going_back_to_n_steps_and_n_more_equal_2n_bit_for_bit(trained, kit):
    """Whatever a checkpoint left out would still be as it was after 2N."""
    agent, weights, folder = trained(kit.kind)
    assert atk.CheckpointManager(folder).load_checkpoint(agent).env_steps.numpy() == 512
    agent.fit(agent.env_name, 512, epochs=2, verbose=0)
    assert same_weights(all_weights(agent), weights)


@kits(slow=["PPO", "DQN"])
@pytest.mark.filterwarnings("ignore:The learning rate is 0")
def test_a_number_takes_the_place_of_a_schedule_in_the_compiled_program(trained, kit):
    agent = trained(kit.kind)[0]
    before, traced = [weight.numpy() for weight in agent.trainable_weights], agent.train_function
    agent.set_parameter("learning_rate", 0)
    agent.fit(agent.env_name, 256, verbose=0)
    assert same_weights(before, agent.trainable_weights)
    agent.set_parameter("learning_rate", 0.01)
    agent.fit(agent.env_name, 256, verbose=0)
    assert not same_weights(before, agent.trainable_weights)
    assert (agent.train_function is traced, traced.experimental_get_tracing_count()) == (True, 1)


@kits("PPO", slow=["DQN"])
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


@pytest.mark.slow
def test_settings_and_compile_options_round_trip(kit, tmp_path):
    agent = kit.agent(seed=None, hidden_units=[8], recurrent="lstm", discount=0.5, name="mine")
    agent.compile("sgd", jit_compile=False, steps_per_execution=3)
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    assert (loaded.name, loaded.seed, loaded.settings) == ("mine", agent.seed, agent.settings)
    assert (loaded.jit_compile, loaded.steps_per_execution) == (False, 3)
    assert isinstance(loaded.optimizer, keras.optimizers.SGD)


@kits(slow=["PPO", "SAC"])
def test_a_frozen_layer_stays_frozen_and_the_optimizer_is_kept(kit, tmp_path):
    agent = kit.agent(recurrent="gru", recurrent_units=2)
    agent.policy.memory.trainable, before = False, agent.policy.memory.get_weights()
    agent.fit(kit.env, 1, verbose=0)
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    assert same_weights(before, loaded.policy.memory.get_weights())
    assert loaded.policy.memory.trainable_weights == []
    assert same_weights(all_weights(agent), all_weights(loaded))
