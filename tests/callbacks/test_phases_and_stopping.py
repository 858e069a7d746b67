import keras
import numpy as np
import pytest
import tensorflow as tf

from agents_tk.callbacks import Phase, Phases, TargetReturn, TimeBudget
from tests.helpers import rewinder, small_agent, stub_agent
from tests.toy_envs import TensorCounter

PAY = tf.Variable(1.0)
ENV = TensorCounter(4, sabotage=lambda time, shown, _, *ends: (time, shown, PAY.value(), *ends))


@pytest.fixture(scope="module")
def agent():
    return stub_agent(ENV)


def fit(agent, steps, *callbacks, **options):
    return agent.fit(ENV, steps, num_envs=1, callbacks=callbacks, verbose=0, **options).history


def test_each_phase_begins_on_time_and_the_last_ends_training():
    agent, seen = stub_agent(ENV), []

    def paying(amount):
        return lambda agent: (PAY.assign(amount), seen.append(int(agent.env_steps.numpy())))

    phases = Phases([Phase("low", 32, paying(0)), Phase("high", 40, paying(2))])
    history = fit(agent, 1000, phases, epochs=1)
    # 32 steps have paid 0, and 48 have paid 2, in episodes of 4.
    assert (seen, history["phase"], history["episode_return"]) == ([0, 32], [1], [4.8])
    fit(agent, 1000, phases, epochs=1, initial_step=48)
    assert (seen, agent.env_steps.numpy()) == ([0, 32, 80], 112)


def test_a_target_or_a_budget_stops_training(agent):
    PAY.assign(1)
    assert len(fit(agent, 48, TargetReturn(4.1), TimeBudget(1e6))["loss"]) == 3
    assert len(fit(agent, 48, TargetReturn(4))["loss"]) == 1
    assert len(fit(agent, 48, TimeBudget(1e-9))["loss"]) == 1
    with pytest.raises(ValueError, match="Give `fit` a `validation_env`"):
        fit(agent, 16, TargetReturn(4, monitor="val_episode_return"))


def test_losses_aggregate_by_mean_or_last():
    def losses(aggregation, per_execution):
        agent, seen = rewind(), []
        agent.steps_per_execution = per_execution
        note = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda _, logs: seen.append(logs["loss"])
        )
        fit(agent, 64, note, epochs=1, aggregation=aggregation)
        return seen

    rewind = rewinder(small_agent(ENV))
    each = losses("last", 1)
    assert losses("last", 4) == each[-1:]
    assert losses("mean", 2) == pytest.approx([np.mean(each[:2]), np.mean(each)])
