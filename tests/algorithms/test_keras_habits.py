"""What a Keras user reaches for either works, or says what does."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import agents_tk as atk
import exporters
from tests.every_agent import ENVS, make
from tests.helpers import small_agent


def with_a_head(base):
    """The head must learn a constant, from a term that `base` knows nothing of."""

    class WithHead(base):
        def make_networks(self):
            super().make_networks()
            self.head = keras.layers.Dense(1, kernel_initializer="zeros")
            self.head(self.policy.example_features())

        def loss(self, batch):
            terms, error = super().loss(batch), tf.square(self.head(batch.features)[:, 0] - 3)
            return terms | {"loss": terms["loss"] + error, "head_error": error}

    return WithHead


@pytest.mark.parametrize("kind", ["PPO", "DQN", "SAC", "Dreamer"])
@pytest.mark.slow
def test_an_added_term_is_minimised_and_logged(kind, tmp_path):
    small = {"recurrent_units": 8, "recurrent_blocks": 2, "latents": 2, "imagined_steps": 2}
    settings = small | {"batch_size": 2, "sequence_length": 2} if kind == "Dreamer" else {}
    agent = small_agent(
        ENVS[kind], kind=with_a_head(getattr(atk, kind)), learning_rate=0.01, **settings
    )
    agent.compile(run_eagerly=kind == "Dreamer", jit_compile=False)
    history = agent.fit(ENVS[kind], 32, num_envs=2, verbose=0, aggregation="last").history
    # Each of Adam's two first steps is as long as the rate, and the first error is 3 squared.
    assert agent.head.bias.numpy() == pytest.approx([0.02], abs=1e-3)
    assert 7 < history["head_error"][0] < 9
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    assert (type(loaded), loaded.head.bias.numpy()) == (type(agent), agent.head.bias.numpy())


class Counting(keras.layers.Layer):
    def __init__(self, name):
        super().__init__()
        self.rows = keras.metrics.Sum(name=name)

    def call(self, x):
        self.rows.update_state(tf.ones_like(x[:, 0]))
        return x


@pytest.mark.parametrize(("kind", "xla"), [("PPO", True), ("DQN", False)])
@pytest.mark.slow
def test_the_metrics_of_layers_are_logged_for_each_epoch(kind, xla, tmp_path):
    encoder = keras.Sequential([keras.layers.Dense(4), Counting("rows"), Counting("q_value")])
    encoder.compile("adam", "mse")  # Its own tracker of a loss is none of the agent's.
    agent = small_agent("CartPole-v1", xla, kind, encoder=encoder)
    history = agent.fit("CartPole-v1", 128, num_envs=2, epochs=2, verbose=0).history
    # PPO passes twice over an epoch's 64 steps. DQN draws 32 rows for every 16 steps.
    assert history["rows"] == history["q_value_1" if kind == "DQN" else "q_value"] == [128, 128]
    assert not [name for name in history if name.startswith("loss_")]
    # Acting counts nothing, so the policy can be exported.
    policy = exporters.load_policy(agent.export(tmp_path))
    assert policy.act(np.zeros(4))[0] == agent.act(np.zeros(4))[0]
    assert agent.metric_logs()["rows"] == 128


@pytest.mark.parametrize("name", ["train_step", "test_step", "compute_loss", "compute_metrics"])
def test_a_method_that_would_never_be_called_is_refused(name):
    mixin = type("Mixin", (), {name: lambda self, data: {}})
    for bases, members in [((atk.PPO,), {name: print}), ((mixin, atk.DQN), {})]:
        with pytest.raises(TypeError, match=rf"never calls `Mine.{name}`.* `loss\(self, batch\)`"):
            type("Mine", bases, members)


def test_a_supervised_loss_is_refused_with_the_way_that_works():
    agent = make("PPO")
    for habit in [
        lambda: agent.compile(loss="mse"),
        lambda: agent.compile("adam", metrics=["mae"]),
        lambda: agent.add_loss(tf.constant(1.0)),
        lambda: setattr(agent, "train_step", print),
    ]:
        with pytest.raises(TypeError, match=r"override `loss\(self, batch\)`"):
            habit()
    with pytest.raises(TypeError, match=r"takes no `jit`\.$"):
        agent.compile(jit=True)
    with pytest.raises(NotImplementedError, match="`collect`"):
        agent.train_on_batch(np.zeros(4))
