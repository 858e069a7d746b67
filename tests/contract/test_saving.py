import keras
from keras import layers

from tests.helpers import all_weights, python, same_weights

CONTINUE = """
import sys
import agents_tk
import keras

agent = keras.saving.load_model(sys.argv[1])
agent.fit(sys.argv[2], steps=512)
agent.save(sys.argv[1])
"""


def test_n_steps_and_n_more_equal_2n_however_they_are_cut_up(kit):
    options = {"prioritized": True, "n_step": 3} if kit.replays else {}
    agent, twin = (kit.agent(xla=True, **options) for _ in range(2))
    agent.fit(kit.env, 512, epochs=1, verbose=0)
    agent.fit(kit.env, 512, epochs=2, verbose=0)
    twin.fit(kit.env, 1024, epochs=1, verbose=0)
    assert same_weights(all_weights(agent), all_weights(twin))
    assert agent.train_function.experimental_get_tracing_count() == 1


def test_a_new_process_continues_bit_for_bit_or_says_what_restarted(kit, tmp_path):
    encoder = keras.Sequential([layers.Dense(8), layers.Dropout(0.2)])
    agent, path = kit.agent(recurrent="gru", encoder=encoder), tmp_path / "agent.keras"
    agent.fit(kit.env, 512, verbose=0)
    agent.save(path)
    assert same_weights(all_weights(agent), all_weights(keras.saving.load_model(path)))
    agent.fit(kit.env, 512, verbose=0)
    output = python("-c", CONTINUE, path, kit.env).stdout
    resumed = keras.saving.load_model(path)
    assert resumed.env_steps.numpy() == 1024
    assert "episodes in progress" not in output
    assert ("Replay has restarted empty" in output) == kit.replays
    assert same_weights(all_weights(agent), all_weights(resumed)) != kit.replays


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
