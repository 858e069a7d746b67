"""What the agent gives a user's layers, and what it does with their outputs, suit those layers."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers

import agents_tk as atk
import exporters
from agents_tk.networks.stored import loading
from tests.helpers import small_agent
from tests.toy_envs import TWO, UNIT, Bandit

FAR = spaces.Box(900, 1100, (2,))
PAIR = spaces.Dict(own=FAR, other=FAR)


def adapted():
    (layer := layers.Normalization()).adapt(np.float32([[900, 900], [1100, 1100]]))
    return layer


def encoder_of(read):
    inputs = {key: keras.Input((2,), name=key) for key in PAIR}
    return keras.Model(inputs, layers.Concatenate()([read(inputs["own"]), inputs["other"]]))


def shown_to_the_layers(agent):
    normalizer = agent.policy.normalizer
    normalizer.update(dict.fromkeys(PAIR, tf.constant([[900.0] * 2, [1100.0] * 2])), tf.ones(2))
    found = normalizer(dict.fromkeys(PAIR, tf.constant([[1050.0] * 2])))
    return [float(found[key][0, 0]) for key in ("own", "other")]


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda x: adapted()(x), 1050),
        (lambda x: layers.Rescaling(1e-3)(x[:, :1]), 1050),
        (lambda x: layers.Flatten()(layers.Embedding(1200, 1)(x)), 1050),
        (lambda x: atk.layers.AttentionPooling(2, 1)(layers.Dense(2)(x[..., None]), x > 0), 1050),
        (lambda x: atk.layers.StrategyConditioning(2)(x, x), 1050),
        (lambda x: layers.Normalization()(x), 0.5),
        (lambda x: layers.Rescaling(2.0)(layers.Dense(2)(x)), 0.5),
    ],
)
def test_only_a_leaf_that_the_users_layers_scale_is_left_raw(read, expected):
    agent = small_agent(Bandit(PAIR), encoder=encoder_of(read))
    assert shown_to_the_layers(agent) == pytest.approx([expected, 0.5])


@pytest.mark.slow
def test_a_users_normalization_is_learned_through_saved_and_exported(tmp_path):
    env = functools.partial(Bandit, FAR, reward=lambda x, action: action == (x[0] > 1000))
    agent = small_agent(env, encoder=keras.Sequential([adapted()]), learning_rate=0.02)
    agent.fit(env, 1024, num_envs=4, epochs=1, verbose=0)
    agent.save(tmp_path / "agent.keras")
    agent = keras.saving.load_model(tmp_path / "agent.keras")
    for policy in (agent, exporters.load_policy(agent.export(tmp_path))):
        assert policy.act([[940, 1000], [1060, 1000]])[0].tolist() == [0, 1]
    assert agent.policy.normalizer(tf.constant([[940.0, 1000.0]]))[0, 0] == 940


def test_a_normalization_after_the_features_is_refused():
    actor = keras.Sequential([adapted(), layers.Dense(1)])
    with pytest.raises(ValueError, match=r"`actor` has a `Normalization`.*`encoder`"):
        small_agent(Bandit(FAR, UNIT), kind="TD3", actor=actor)


def heads(*outputs):
    inputs = keras.Input((1,))
    ends = [change(layers.Dense(size)(inputs)) for size, change in outputs]
    return keras.Model(inputs, ends if len(ends) > 1 else ends[0])


def same(x):
    return x


@pytest.mark.parametrize(
    ("kind", "outputs", "wrong"),
    [
        ("TD3", [(1, keras.ops.tanh)], "tanh"),
        ("TD3", [(1, lambda x: 2 * keras.ops.tanh(x) + 1)], "tanh"),
        ("TD3", [(1, lambda x: x + keras.ops.tanh(x))], None),
        ("SAC", [(1, keras.ops.sigmoid), (1, same)], "sigmoid"),
        ("SAC", [(1, same), (1, keras.ops.softplus)], "softplus"),
        ("SAC", [(1, same), (1, keras.ops.tanh)], None),
        ("SAC", [(1, same), (1, lambda x: keras.ops.softplus(x + 5) - 5)], None),
        ("PPO", [(2, layers.Softmax()), (1, same)], "softmax"),
        ("PPO", [(2, keras.ops.log_softmax), (1, keras.ops.tanh)], None),
        ("DQN", [(2, layers.Activation("softmax"))], "softmax"),
    ],
)
def test_a_last_activation_that_would_be_applied_again_is_refused(kind, outputs, wrong):
    space, name = (UNIT, "actor") if kind in ("SAC", "TD3") else (TWO, "network")
    env = Bandit(action_space=space)
    make = functools.partial(small_agent, env, kind=kind, **{name: heads(*outputs)})
    if wrong:
        with pytest.raises(ValueError, match=f"`{name}` ends in {wrong}.*Remove that activation"):
            make()
    else:
        assert space.contains(make().act([0.5])[0])


def test_a_stored_agent_with_such_an_activation_still_opens(tmp_path):
    with loading():
        agent = small_agent(Bandit(UNIT, UNIT), kind="TD3", actor=heads((1, keras.ops.tanh)))
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    assert loaded.act([0.5])[0] == agent.act([0.5])[0]
