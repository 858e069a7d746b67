import re

import numpy as np
import pytest
import tensorflow as tf

import agents_tk as atk
from agents_tk.conformance.probes import PROBES, ProbeEnv
from examples.a2c import A2C
from examples.munchausen import MunchausenDQN


def without_xla(base):
    class Quick(base):
        def compile(self, *args, **options):
            super().compile(*args, **options | {"jit_compile": False})

    return Quick


class Confused(without_xla(A2C)):
    """Takes each kind of end for the other, and keeps a count that no file holds."""

    def make_networks(self):
        count = tf.Variable(0.0, False)
        self.count = lambda: count.assign_add(1e-3)

    def targets(self, rollout):
        rollout = rollout._replace(terminated=rollout.truncated, truncated=rollout.terminated)
        found = super().targets(rollout)
        return found | {"return": found["return"] + 1e-2 * tf.tanh(self.count())}


@pytest.mark.slow
def test_a_sound_algorithm_passes(capsys):
    atk.check_agent(without_xla(MunchausenDQN), verbose=2, hidden_units=[32], learning_rate=5e-3)
    assert capsys.readouterr().out.count(": ok") == 8


@pytest.mark.slow
def test_each_mistake_is_named_and_no_other():
    with pytest.raises(AssertionError) as caught:
        atk.check_agent(Confused, steps=100_000, skip=["export"], learning_rate=5e-3)
    lines = dict(re.findall(r"\n(.*?): (.*)", str(caught.value)))
    failed = [name for name, text in lines.items() if text not in ("ok", "skipped")]
    assert (failed, lines["export"]) == (["time limit", "termination", "resume"], "skipped")
    assert "add_weight" in lines["resume"]


@pytest.mark.parametrize("is_continuous", [False, True])
def test_only_the_right_choices_pass_the_probes(is_continuous):
    atk.envs.check_env(env := ProbeEnv(is_continuous))

    def failed(choices):
        return env.failed(np.float32(2 * choices - 1)[:, None] if is_continuous else choices)

    right = np.tile([1, 0], 7)
    assert (failed(right), failed(0 * right), failed(1 - right)) == ([], [*PROBES], [*PROBES])


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="Give the agent's class"):
        atk.check_agent("ppo")
    with pytest.raises(ValueError, match="Did you mean `time limit`"):
        atk.check_agent(A2C, skip=["timelimit"])
    with pytest.raises(ValueError, match="no game"):
        atk.check_agent(atk.AlphaZero)
