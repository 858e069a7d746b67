"""Every collector gives the same valid rows for the same deterministic env."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from agents_tk.collectors.acting import ActingStep
from agents_tk.collectors.player import local_collector
from agents_tk.core.tensors import merge_axes
from agents_tk.envs.source import EnvSource
from exporters.runtime.session_function import SessionFunction
from tests.helpers import assert_nests_close, small_agent
from tests.toy_envs import Counter, TensorCounter, Vault

SEED = tf.constant([5, 6])
TRUNCATING = {"terminate": False, "truncate": True}
make_counter = functools.partial(Counter, **TRUNCATING)


class ReusedArray(Counter):
    """Writes every observation into one array."""

    def __init__(self):
        super().__init__(**TRUNCATING)
        self.array = np.zeros(1, np.float32)

    def reset(self, **options):
        self.array[:] = super().reset(**options)[0]
        return self.array, {}

    def step(self, action):
        self.array[:], *rest = super().step(action)
        return self.array, *rest


SOURCES = {
    "compiled": TensorCounter(**TRUNCATING),
    "list": make_counter,
    "reused array": ReusedArray,
    **{
        mode.name: functools.partial(SyncVectorEnv, [make_counter] * 2, False, autoreset_mode=mode)
        for mode in AutoresetMode
    },
}


def two_rollouts(env, policy, length):
    collector = local_collector(EnvSource(env), policy, 2, None)
    collector.attach(length, lambda: ActingStep(policy, 2, length, False, jit_compile=True))
    carry, first = collector.collect(collector.start(SEED), length, SEED)
    return first, collector.collect(carry, length, SEED + 1)[1]


@pytest.mark.parametrize("name", SOURCES)
def test_valid_rows_hold_true_successors_and_never_a_reset(name):
    rollouts = two_rollouts(SOURCES[name], small_agent(Counter).policy, 4)
    data = tf.nest.map_structure(
        lambda *x: np.concatenate(x)[:, 1], *(r.transitions for r in rollouts)
    )
    rows = zip(
        data.step.observation[:, 0],
        data.step.first,
        data.next_step.observation[:, 0],
        data.reward,
        data.truncated,
        strict=True,
    )
    valid = [row for row, keep in zip(rows, data.valid, strict=True) if keep]
    assert valid[:6] == 2 * [
        (0, True, 1, 1, False),
        (1, False, 2, 1, False),
        (2, False, 3, 1, True),
    ]
    assert data.valid.sum() == (6 if name == "NEXT_STEP" else 8)
    assert not data.terminated.any()


@pytest.mark.parametrize("recurrent", ["gru", "lstm"])
@pytest.mark.parametrize("env", [Vault, TensorCounter(), SOURCES["NEXT_STEP"]])
@pytest.mark.slow
def test_unroll_reproduces_the_recorded_log_probabilities(env, recurrent):
    policy = small_agent(env, recurrent=recurrent).policy
    generator = np.random.default_rng(0)
    for variable in policy.trainable_variables:
        variable.assign(generator.normal(0, 0.3, variable.shape))
    # The second rollout starts in mid-episode, and crosses further ends.
    rollout = two_rollouts(env, policy, 10)[1]
    features, _ = policy.unroll(rollout.transitions.step, rollout.policy_state)
    rows = merge_axes(rollout.transitions)
    distribution = policy.distribution(features, rows.step.action_mask, ())
    assert np.abs(rollout.policy_state["hidden"]).max() > 0.01
    assert np.ptp(rows.extras["log_prob"]) > 0.05
    np.testing.assert_allclose(
        distribution.log_prob(rows.action), rows.extras["log_prob"], atol=1e-4
    )


def test_the_acting_path_for_a_gpu_gives_the_same_state(monkeypatch):
    policy = small_agent(Vault, recurrent="lstm").policy
    expected = two_rollouts(Vault, policy, 3)[1].policy_state
    monkeypatch.setattr(SessionFunction, "can_run", lambda _: False)
    assert_nests_close(two_rollouts(Vault, policy, 3)[1].policy_state, expected)
