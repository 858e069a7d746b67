import json

import keras
import numpy as np
import pytest

from agents_tk.schedules import Cyclic, Linear, OneCycle, Sequence, WarmUp
from tests.helpers import small_agent
from tests.toy_envs import TensorCounter

COSINE = keras.optimizers.schedules.CosineDecay(2.0, 10)
CASES = {
    "linear": (Linear(1, -1, 10), {0: 1, 1: 0.8, 10: -1, 99: -1}),
    "warm number": (WarmUp(4, 8, start=2), {0: 2, 2: 2.5, 8: 4, 99: 4}),
    "warm schedule": (WarmUp(COSINE, 4), {0: 0, 1: 0.5, 4: 2, 9: 1, 14: 0}),
    # A third of the way along half a cosine is a quarter of the way up.
    "one cycle": (OneCycle(25, 100, end=5), {0: 1, 10: 7, 15: 13, 30: 25, 65: 15, 999: 5}),
    "cyclic": (Cyclic(1, 3, 8, decay=0.5), {0: 1, 1: 1.5, 4: 3, 6: 2, 8: 1, 12: 2, 20: 1.5}),
    "far cycle": (Cyclic(0, 1, 4), {2**40 + 1: 0.5}),
    "sequence": (Sequence([5, Linear(4, 0, 4), 7], [2, 5]), {1: 5, 2: 4, 4: 2, 5: 7}),
}


@pytest.mark.parametrize("name", CASES)
def test_values_also_after_a_round_trip(name, run):
    schedule, expected = CASES[name]
    stored = json.dumps(keras.saving.serialize_keras_object(schedule))
    loaded = keras.saving.deserialize_keras_object(json.loads(stored))
    values = run(lambda *steps: list(map(loaded, steps)), *map(np.int64, expected))
    assert values == pytest.approx(list(expected.values()), abs=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Linear(1, 0, 0), "`steps` must be a whole number"),
        (lambda: WarmUp(abs, 5), "`schedule` must be a number, or a schedule"),
        (lambda: Sequence([1, 2], [5, 9]), "must be a list of 3"),
        (lambda: Sequence([1, 2, 3], [9, 5]), "`milestones` must rise"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_setting_counts_env_steps_is_logged_and_stays_in_its_range():
    env, falling = TensorCounter(), Linear(1, -1, 64)
    agent = small_agent(env, entropy_coefficient=falling, value_coefficient=0)
    history = agent.fit(env, 48, epochs=3, num_envs=1, verbose=0).history
    assert history["entropy_coefficient"] == [0.5, 0, 0]
    # Each epoch has learned with the value at its start.
    bonus = np.subtract(history["policy_loss"], history["loss"]) / history["entropy"]
    assert bonus == pytest.approx([1, 0.5, 0], abs=1e-4)


@pytest.mark.slow
def test_epsilon_follows_a_schedule_until_it_is_set():
    env = TensorCounter()
    agent = small_agent(env, kind="PQN", epsilon=Linear(1, 0, 64))
    assert agent.fit(env, 32, num_envs=1, verbose=0).history["epsilon"] == [0.75, 0.5]
    agent.set_parameter("epsilon", 0.125)
    assert agent.policy.epsilon.numpy() == 0.125
    assert agent.fit(env, 16, num_envs=1, verbose=0).history["epsilon"] == [0.125]


def test_two_schedules_for_one_rate_are_refused():
    agent = small_agent(TensorCounter(), learning_rate=Linear(1, 0, 5))
    with pytest.raises(ValueError, match="and so is the optimizer's"):
        agent.compile(keras.optimizers.SGD(COSINE))
