import functools
import re
import threading

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import Stub, all_weights, reused_agent, same_weights, small_agent, stub_agent
from tests.toy_envs import Counter, Sabotaged, TensorCounter

ENV = "CartPole-v1"
python_env = functools.partial(gymnasium.make, ENV)


# The statistics that a stub keeps show each step that a Python env has taken.
@pytest.mark.slow
@pytest.mark.parametrize(("env", "kind"), [(ENV, "PPO"), (python_env, Stub)])
def test_a_seed_fixes_the_run_however_it_is_cut_up(env, kind):
    def train(seed, epochs):
        agent = small_agent(env, kind=kind, seed=seed)
        agent.fit(env, 1024, epochs=epochs, verbose=0)
        assert agent.train_function.experimental_get_tracing_count() == 1
        return all_weights(agent)

    first = train(1, epochs=1)
    assert same_weights(first, train(1, epochs=3))
    assert not same_weights(first, train(2, epochs=1))


def test_steps_round_up_and_a_second_fit_continues_without_a_new_trace():
    agent = reused_agent(ENV)
    assert agent.fit(ENV, 1100, epochs=2, verbose=0).history["env_steps"] == [768, 1280]
    traced = agent.train_function
    with pytest.warns(UserWarning, match="only 1 iteration"):
        assert agent.fit(ENV, 1, epochs=2, verbose=0).history["env_steps"] == [1536]
    assert agent.train_function is traced
    weights, twin = all_weights(agent), reused_agent(ENV)
    twin.fit(ENV, 1536, verbose=0)
    assert same_weights(weights, all_weights(twin))


@pytest.mark.slow
def test_a_changed_env_is_compiled_anew():
    env = TensorCounter(length=2)
    agent = stub_agent(env)
    agent.fit(env, 1, verbose=0)
    env.length = 4
    assert agent.fit(env, 1, verbose=0).history["episode_return"] == [4]


def test_restarted_episodes_are_reported(capsys):
    agent = stub_agent(Counter)
    agent.fit(Counter, 1)
    assert "restarted" not in capsys.readouterr().out
    agent.fit(Counter, 1)
    assert "episodes in progress have restarted" in capsys.readouterr().out


def test_batch_hooks_frame_each_execution_and_can_stop_training():
    agent, calls = stub_agent(ENV), []
    agent.compile(jit_compile=False, steps_per_execution=3)

    def end(batch, logs):
        calls.append((batch, logs["env_steps"]))
        agent.stop_training = batch == 5

    hooks = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: calls.append(batch), on_train_batch_end=end
    )
    history = agent.fit(ENV, 100 * 256, epochs=2, callbacks=[hooks], verbose=0).history
    assert calls == [0, (2, 768), 3, (5, 1536)]
    assert history["env_steps"] == [1536]


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.slow
def test_run_eagerly_shows_real_values_and_keeps_the_optimizer(compiled):
    eager = []

    class Spy(keras.Layer):
        def call(self, inputs):
            eager.append(tf.executing_eagerly())
            return inputs

    env = TensorCounter() if compiled else Counter
    agent = small_agent(env, encoder=Spy(), rollout_length=4, recurrent="gru")
    before, optimizer = agent.get_weights(), agent.optimizer
    agent.compile(run_eagerly=True)
    eager.clear()
    assert agent.fit(env, 16, num_envs=2, verbose=0).history["episode_return"] == [3, 3]
    assert set(eager) == {True}
    assert agent.optimizer is optimizer
    assert not same_weights(before[-8:], agent.get_weights()[-8:])


def test_envs_run_on_the_calling_thread_and_ctrl_c_passes_through():
    def interrupt(*_):
        assert threading.current_thread() is caller
        raise KeyboardInterrupt

    caller, env = threading.current_thread(), Sabotaged(Counter(), 20, interrupt)
    agent = stub_agent(env)
    with pytest.raises(KeyboardInterrupt):
        agent.fit(env, 100, verbose=0)
    assert agent.env_steps.numpy() == 16


@pytest.mark.parametrize("by_callback", [False, True])
@pytest.mark.slow
def test_the_instance_being_trained_on_can_also_be_evaluated(by_callback):
    env = Counter(length=5)
    agent, wrapped = stub_agent(env), gymnasium.wrappers.TimeLimit(env, 9)
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: agent.evaluate(wrapped))
    options = {"callbacks": [callback]} if by_callback else {"validation_env": wrapped}
    assert agent.fit(env, 48, verbose=0, **options).history["episode_return"] == [5, 5, 5]


def test_returns_from_another_env_are_forgotten():
    agent = stub_agent(Counter)
    agent.fit(Counter, 1, verbose=0)
    assert agent.fit(lambda: Counter(8), 1, verbose=0).history["episode_return"] == [8]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "`steps` must be a whole number, at least 1"),
        ({"epochs": -1}, "`epochs` must be"),
        ({"num_envs": 0}, "`num_envs` must be"),
        ({"verbose": 7}, "`verbose` must be"),
        ({"num_envs": 1}, r"`minibatches` is 32, but 1 env\(s\) .* give only 16 step"),
        ({"env": "Pendulum-v1"}, r"`observation` is float32\[4\].* and float32\[3\]"),
        ({"validation_env": "Acrobot-v1"}, "The env does not match the policy"),
    ],
)
def test_impossible_calls_fail_before_any_training(options, message):
    agent = small_agent(ENV, minibatches=32)
    with pytest.raises(ValueError, match=message):
        agent.fit(**{"env": ENV, "steps": 100} | options)
    assert agent.env_steps.numpy() == 0


def test_the_progress_bar_shows_return_speed_and_time_left(capsys):
    agent = stub_agent(Counter)
    agent.fit(Counter, 512, epochs=1, verbose=0)
    assert capsys.readouterr().out == ""
    agent.fit(Counter, 512, epochs=1, verbose=1)
    output = capsys.readouterr().out
    assert "%|" in output
    assert re.search(r"512/512 steps  return 3\.00  [\d,]+ steps/s  ETA 00:00", output)


def test_summary_lists_the_networks_and_supervised_methods_are_refused(capsys):
    agent = small_agent(ENV)
    agent.summary()
    assert re.search(r"(?s)actor.*critic.*Trainable params: 211", capsys.readouterr().out)
    with pytest.raises(NotImplementedError, match="Use `act`"):
        agent.predict(np.zeros((1, 4)))
