"""Dreamer's parts and the β-VAE, against values worked out by hand."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf

from agents_tk.core.randomness import uniform
from agents_tk.maths.returns import imagined_returns
from agents_tk.world_models import (
    RSSM,
    BetaVAE,
    BlockGRUCell,
    ReturnScale,
    TwoHotHead,
    symexp,
    symlog,
)


def gradients(function, *values):
    values = [tf.constant(x) for x in values]
    with tf.GradientTape() as tape:
        tape.watch(values)
        result = function(*values)
    return [x.numpy() for x in tape.gradient(result, values, unconnected_gradients="zero")]


def test_symlog_and_its_inverse(run):
    values = np.float32([1 - math.e, 0, math.e**2 - 1])
    assert run(symlog, values) == pytest.approx([-1, 0, 2])
    assert run(symexp, np.float32([-1, 0, 2])) == pytest.approx(values)
    assert gradients(symlog, [-1.0, 0.0, 3.0])[0] == pytest.approx([0.5, 1, 0.25])


def test_two_hot_targets_predictions_and_loss(run):
    head = TwoHotHead(bins=5, limit=2)
    targets = np.float32([math.exp(0.25) - 1, 1 - math.e, 1e6])
    expected = [[0, 0, 0.75, 0.25, 0], [0, 1, 0, 0, 0], [0, 0, 0, 0, 1]]
    np.testing.assert_allclose(run(head.encode, targets), expected, atol=1e-6)
    logits = np.log(np.float32([[0.1, 0.1, 0.2, 0.4, 0.2]]))
    assert run(head.predict, logits) == pytest.approx(math.exp(0.5) - 1)
    loss = -0.75 * math.log(0.2) - 0.25 * math.log(0.4)
    assert run(head.loss, logits, targets[:1]) == pytest.approx(loss)
    assert head.predict(head(tf.ones((1, 3)))).numpy() == pytest.approx(0, abs=1e-6)


def test_imagined_returns(run):
    rows = np.float32([[1, 2, 3], [10, 20, 30], [0.9, 0.5, 0.8]])[..., None]
    # 3 + 0.8 · 30 = 27, then 2 + 0.5 · (10 + 13.5) = 13.75, then 1 + 0.9 · (5 + 6.875).
    found = run(lambda *x: imagined_returns(*x, 0.5), *rows)
    assert found.ravel() == pytest.approx([11.6875, 13.75, 27])


def test_returns_are_scaled_by_their_percentiles_but_never_up():
    scale = ReturnScale(rate=0.01)
    returns = np.random.default_rng(0).permutation(np.float32([-1e6, *range(1, 100), 1e6]))
    assert scale.measure(returns) == 90
    scale.update(90.0)
    assert scale(tf.constant(2.0)) == 2
    scale.update(90.0)
    assert scale(tf.constant(2.0)).numpy() == pytest.approx(2 / 1.791)


def test_latents_are_drawn_by_their_probabilities_and_pass_gradients_straight_through():
    probabilities = np.tile(np.float32([[0.1, 0.5], [0.2, 0.25], [0.7, 0.25]]), (20_000, 1, 1))
    noise = uniform((20_000, 6), (0, 0))
    drawn = RSSM.sample(tf.constant(probabilities), noise).numpy().reshape(-1, 3, 2)
    assert (set(drawn.ravel()), set(drawn.sum(1).ravel())) == ({0, 1}, {1})
    np.testing.assert_allclose(drawn.mean(0), probabilities[0], atol=0.01)
    slopes = gradients(lambda x: RSSM.sample(x, noise[:1]) * np.arange(6), probabilities[:1])
    assert slopes[0].ravel().tolist() == [0, 1, 2, 3, 4, 5]


def test_each_side_of_the_kl_trains_one_distribution_and_free_nats_train_none():
    pair = [[[0.9], [0.1]]], [[[0.5], [0.5]]]
    nats = 0.9 * math.log(1.8) + 0.1 * math.log(0.2)
    assert np.ravel(RSSM.divergences(*map(tf.constant, pair), 0.0)) == pytest.approx([nats] * 2)
    of_prior = gradients(lambda *x: RSSM.divergences(*x, 0.0)[0], *pair)
    assert np.ravel(of_prior) == pytest.approx([0, 0, -1.8, -0.2])
    of_posterior = gradients(lambda *x: RSSM.divergences(*x, 0.0)[1], *pair)
    assert np.ravel(of_posterior) == pytest.approx([1 + math.log(1.8), 1 + math.log(0.2), 0, 0])
    assert not np.any(gradients(lambda *x: sum(RSSM.divergences(*x, 1.0)), *pair))


def test_a_block_gru_step_by_hand():
    (cell := BlockGRUCell(4, blocks=2)).build((None, 3))
    assert [x.kernel.shape for x in (*cell.from_state, *cell.gates)] == [(2, 2)] * 2 + [(2, 6)] * 2
    for gates, candidate in zip(cell.gates, (2.0, -4.0), strict=True):
        gates.set_weights([np.zeros((2, 6)), np.repeat([0, candidate, 1], 2)])
    state, _ = cell(tf.ones((1, 3)), [tf.constant([[1.0, 0, 1, 0]])])
    # Both gates are at a half.
    expected = (np.tanh([1, 1, -2, -2]) + np.array([1, 0, 1, 0])) / 2
    np.testing.assert_allclose(state[0], expected, atol=1e-6)


def test_the_parts_work_in_a_users_model_and_are_saved(tmp_path):
    inputs = keras.Input((5, 3))
    outputs = TwoHotHead(7)(keras.layers.RNN(BlockGRUCell(4, 2, seed=0))(inputs))
    (model := keras.Model(inputs, outputs)).layers[-1].dense.kernel.assign(np.eye(4, 7))
    model.save(tmp_path / "model.keras")
    examples = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(examples), model(examples))

    rssm = RSSM.from_config(
        RSSM(8, latents=2, latent_classes=3, layer_units=4, seed=0).get_config()
    )
    hidden, latent, posterior = rssm(tf.constant(examples), tf.ones((2, 5, 1)), tf.zeros((5, 8)))
    assert (hidden.shape, latent.shape, posterior.shape) == ((2, 5, 8), (2, 5, 6), (2, 5, 3, 2))
    assert not hidden[0].numpy().any()
    np.testing.assert_allclose(hidden[1], rssm.advance(hidden[0], latent[0], tf.ones((5, 1))))


def test_the_vae_loss_by_hand():
    (vae := BetaVAE(1, beta=3, hidden_units=())).build((None, 2))
    vae.head.set_weights([np.array([[1, 0], [0, 0]]), np.array([0, math.log(4)])])
    vae.decoder.set_weights([np.array([[1, 0]]), np.zeros(2)])
    logs = vae.evaluate(np.float32([[2, 3]]), return_dict=True, verbose=0)
    kl = 0.5 * (2**2 + 4 - 1 - math.log(4))
    assert logs == pytest.approx({"reconstruction_loss": 9, "latent_kl": kl, "loss": 9 + 3 * kl})


@pytest.mark.slow
def test_a_vae_finds_the_one_factor_of_its_data_and_is_saved(tmp_path):
    factor = np.random.default_rng(0).uniform(-1, 1, (512, 1)).astype(np.float32)
    examples = (factor * np.float32([1, -2, 3, 1])).reshape(-1, 2, 2)
    vae = BetaVAE(2, beta=0.1, hidden_units=(16,), seed=0)
    vae.compile(keras.optimizers.Adam(0.01))
    history = vae.fit(examples, epochs=12, validation_split=0.25, shuffle=False, verbose=0).history
    assert history["val_reconstruction_loss"][-1] < 0.1
    vae.save(tmp_path / "vae.keras")
    latents = keras.saving.load_model(tmp_path / "vae.keras").encode(examples)
    np.testing.assert_array_equal(latents, vae.encode(examples))
    assert abs(np.corrcoef(factor[:, 0], latents[:, np.std(latents, 0).argmax()])[0, 1]) > 0.95
    assert np.abs(vae.decode(latents) - examples).mean() < 0.15
