import math

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

from agents_tk.core.specs import EnvSpec
from agents_tk.maths.distributions import (
    Categorical,
    Joint,
    Normal,
    correlated_noise,
    squashed_normal,
)
from agents_tk.policies.actions import ActionLayout

# The probabilities 1/6, 2/6 and 3/6.
LOGITS = np.log(np.float32([[[1, 2, 3]]]))
SEED = [1, 2]


def test_categorical_matches_hand_computed_values(run):
    def compute(logits):
        distribution = Categorical(logits)
        return distribution.log_prob([[1]]), distribution.entropy(), distribution.mode()

    log_prob, entropy, mode = run(compute, LOGITS)
    assert log_prob == pytest.approx([math.log(1 / 3)])
    assert entropy == pytest.approx([1.0114043])
    assert mode == [[2]]


def test_mask_governs_probability_entropy_and_mode(run):
    def compute(logits, legal):
        distribution = Categorical(logits, legal)
        return distribution.log_prob([[1]]), distribution.entropy(), distribution.mode()

    log_prob, entropy, mode = run(compute, LOGITS, [[[True, True, False]]])
    assert log_prob == pytest.approx([math.log(2 / 3)])
    assert entropy == pytest.approx([0.6365142])
    assert mode == [[1]]


@pytest.mark.parametrize("legal", [[False, False, False], [False, True, False]])
def test_masks_keep_values_and_gradients_finite(run, legal):
    def compute(logits):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            distribution = Categorical(logits, [[legal]])
            total = distribution.log_prob([[1]]) + distribution.entropy()
        return total, tape.gradient(total, logits)

    assert all(np.isfinite(value).all() for value in run(compute, LOGITS))


def test_draws_follow_the_masked_probabilities_and_the_spreads_and_are_independent(run):
    pair = spaces.Box(-np.inf, np.inf, (2,))
    actions = spaces.Tuple([pair, spaces.Discrete(3), pair])
    layout = ActionLayout(EnvSpec.from_spaces(pair, actions, masked=True))
    outputs = np.tile(np.float32([1, 2, *LOGITS.ravel(), 3, 4]), (20_000, 1))

    def draw(outputs, log_std, mask, seed):
        return layout.sample(outputs, log_std, mask, layout.noise(20_000, seed))

    spreads = np.float32([2, 1, 0.5, 1.5])
    before, choice, after = run(draw, outputs, np.log(spreads), [[True, False, True]], SEED)
    assert np.bincount(choice.ravel()) / 20_000 == pytest.approx([0.25, 0, 0.75], abs=0.01)
    floats = np.hstack([before, after])
    assert floats.mean(0) == pytest.approx([1, 2, 3, 4], abs=0.05)
    assert floats.std(0) == pytest.approx(spreads, rel=0.02)
    assert np.corrcoef(np.hstack([floats, choice]).T) == pytest.approx(np.eye(5), abs=0.03)


def test_many_choices_give_what_few_do(run):
    def compute(logits):
        distribution = Categorical(logits)
        return distribution.log_prob([[1]]), distribution.entropy()

    log_prob, entropy = run(compute, np.tile(LOGITS, 4))
    assert log_prob == pytest.approx([math.log(1 / 12)])
    assert entropy == pytest.approx([1.0114043 + math.log(4)])


def test_normal_matches_hand_computed_values(run):
    def compute(mean, log_std, action):
        distribution = Normal(mean, log_std)
        return distribution.log_prob(action), distribution.entropy()

    log_prob, entropy = run(compute, [[1.0, 0.0]], [math.log(2), 0.0], [[3.0, 0.0]])
    assert log_prob == pytest.approx([-0.5 - 0.6931472 - 1.8378771])
    assert entropy == pytest.approx([0.6931472 + 2.8378771])


def test_the_log_probs_of_joint_parts_add(run):
    def compute(mean):
        joint = Joint({"a": Normal(mean, math.log(2)), "b": Normal(mean, 0.0)})
        return joint.log_prob({"a": mean, "b": mean + 1})

    assert run(compute, [[1.0]]) == pytest.approx([-0.5 - 0.6931472 - 1.8378771])


def test_a_squashed_normal_corrects_for_the_slope_of_tanh(run):
    action, log_prob = run(
        squashed_normal, [[0.5], [30.0]], [[np.log(2).item()], [0.0]], [[0.25], [0.0]]
    )
    assert action.ravel() == pytest.approx([0.761594, 1])
    # -1/32 - log 2 - log √(2π) - log(1 - tanh² 1), and -log √(2π) - log(4 / e^60).
    assert log_prob == pytest.approx([-0.775774, 57.694767], abs=1e-5)


def test_correlated_noise_keeps_its_spread_and_restarts_with_an_episode(run):
    last, fresh = np.float32(np.random.default_rng(0).normal(size=(2, 20_000, 1)))
    first = np.arange(20_000) < 10_000
    noise = run(lambda last, first: correlated_noise(last, first, 0.8, fresh), last, first)
    for rows, expected in [(first, 0), (~first, 0.8)]:
        assert noise[rows].std() == pytest.approx(1, abs=0.03)
        assert np.mean(noise[rows] * last[rows]) == pytest.approx(expected, abs=0.04)
