import time

import keras
import pytest
from gymnasium import spaces

from tests.helpers import all_weights, same_weights, small_agent, stub_agent
from tests.toy_envs import Bandit, Counter, Sabotaged


def test_time_goes_to_whatever_has_taken_it(monkeypatch):
    clock, skipped = time.perf_counter, [0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(skipped))
    env = Sabotaged(Counter(), 2, lambda *result: skipped.append(3000) or result)
    agent = stub_agent(env)
    dawdle = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: skipped.append(1000))
    agent.fit(env, 32, callbacks=[dawdle], verbose=0)
    thousands = {kind: seconds // 1000 for kind, seconds in agent.timings().items() if seconds}
    assert thousands == {"collecting": 3, "learning": 0, "host": 2, "compiling": 0}


def test_a_fused_program_is_reported_and_split_with_no_effect_on_the_agent():
    agent = stub_agent("CartPole-v1", xla="auto")
    agent.fit("CartPole-v1", 2048, verbose=0)
    weights, report, timings = all_weights(agent), agent.compile_report(), agent.timings()
    assert list(report.values())[:3] == ["XLA", "collecting and learning", None]
    assert min(list(report.values())[3:]) > 0
    assert (timings["collecting"], timings["learning"], timings["fused"] > 0) == (None, None, True)
    assert same_weights(weights, all_weights(agent))


@pytest.mark.parametrize(
    ("layer", "compiler", "reason"),
    [
        (keras.layers.Conv2D, "XLA for each update", "convolutions are slow inside a loop"),
        (keras.layers.Conv2DTranspose, "graph", "slow at the convolution 'mine'"),
    ],
)
def test_a_fallback_says_why(layer, compiler, reason):
    env = Bandit(spaces.Box(0, 1, (4, 4, 1)))
    report = small_agent(env, xla="auto", encoder=layer(1, 2, name="mine")).compile_report()
    assert report["compiler"] == compiler
    assert reason in report["fallback"]
