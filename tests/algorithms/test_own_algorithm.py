import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import agents_tk as atk
from agents_tk import algorithms, maths
from examples.a2c import A2C
from examples.munchausen import MunchausenDQN
from tests.helpers import small_agent
from tests.toy_envs import Vault

ENV = "CartPole-v1"


def test_settings_are_inherited_checked_and_given_other_defaults():
    class Settings(algorithms.EpsilonGreedySettings, algorithms.OffPolicySettings):
        batch_size = 7
        weight: float = algorithms.setting(0.5, "A weight.", at_most=1)
        count: int = 3

    settings = Settings()
    # The replay agents' default, and not the one that the first base has inherited.
    assert (settings.hidden_units, settings.batch_size, settings.count) == ((256, 256), 7, 3)
    classes = [Settings.fields()[x].metadata["change"] for x in ("weight", "batch_size", "count")]
    assert classes == ["hot", "recompile", "rebuild"]
    for name, value in [("weight", 2), ("batch_size", 0), ("count", 0.5)]:
        with pytest.raises(ValueError, match=f"`{name}` must be"):
            Settings(**{name: value})
    for members, message in [
        ({"learning_rte": 0.1}, "Did you mean `learning_rate`"),
        ({"__annotations__": {"weight": float}}, "`weight` needs a default"),
        ({"__annotations__": {"weight": float}, "weight": 1}, "default as 1.0"),
    ]:
        with pytest.raises(TypeError, match=message):
            type("Settings", (algorithms.OnPolicySettings,), members)


def test_twin_critics_have_target_weights_by_default():
    class DDPG(algorithms.TwinCritic):
        policy_class = algorithms.DeterministicPolicy
        targets, actor_loss = atk.TD3.targets, atk.TD3.actor_loss

    with pytest.raises(TypeError, match="`exploration_noise`"):
        DDPG("Pendulum-v1")
    DDPG.policy_class = algorithms.SquashedGaussianPolicy
    agent, rows = DDPG("Pendulum-v1", hidden_units=[4]), (tf.ones((1, 3)), tf.ones((1, 1)))
    before = agent.critics(*rows).numpy()
    agent.critics.members[0].layers[-1].bias.assign_add([1.0])
    with agent.target.in_use():
        assert agent.critics(*rows).numpy() == pytest.approx(before)
    assert agent.critics(*rows).numpy() - before == pytest.approx(np.array([[1], [0]]), abs=1e-5)


def test_a_float_setting_is_hot_and_takes_a_schedule():
    class Showing(A2C):
        def loss(self, batch):
            return {"loss": 0.0, "seen": self.settings.gae_lambda}

    agent = small_agent(ENV, kind=Showing, gae_lambda=atk.schedules.Linear(1.0, 0.0, 64))
    fit = functools.partial(agent.fit, ENV, 64, num_envs=2, verbose=0)
    assert fit().history["seen"] == [1.0, 0.5]
    traced = agent.train_function
    agent.set_parameter("gae_lambda", 0.25)
    assert (fit().history["seen"], agent.train_function) == ([0.25, 0.25], traced)
    assert agent.settings.gae_lambda == 0.25


def test_munchausen_targets_match_a_hand_computed_value():
    space = atk.envs.CartPole()
    spec = atk.EnvSpec.from_spaces(space.observation_space, space.action_space, masked=True)
    network = keras.layers.Dense(2, None, True, "zeros", keras.initializers.Constant([1.0, 2.0]))
    agent = MunchausenDQN(spec, network=network, temperature=2.0, bonus_weight=0.5)
    step = agent.policy.example_step(2)
    sample = algorithms.Sample(
        *[tf.zeros(2), (), (), (), maths.split_axes(step, 1)],
        action=tf.constant([1, 0]),
        reward=tf.constant([1.0, 1.0]),
        discount=tf.constant([0.5, 0.5]),
        next_step=step._replace(action_mask=tf.constant([[True, True], [True, False]])),
        last_row=tf.range(2),
        weight=tf.ones(2) / 2,
    )
    # The soft maximum is 2 log(e^0.5 + e) = 2.94815. The second bonus, -1.948, is clipped to -1.
    expected = [1 + 0.5 * (2 - 2.94815) + 0.5 * 2.94815, 1 - 0.5 + 0.5 * 1]
    assert agent.targets(sample, None).numpy() == pytest.approx(expected, abs=1e-4)


class SoftActor(algorithms.OffPolicy):
    """A pairing that no built-in agent has."""

    def make_policy(self):
        return algorithms.ActorCritic(self.spec, self.settings, self.layer_maker)

    def targets(self, sample, seed):
        return sample.reward + sample.discount * self.policy.value(self.next_features(sample))

    def loss(self, batch):
        return {"loss": tf.square(self.policy.value(batch.features) - batch.targets)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [A2C, SoftActor])
def test_it_gets_masks_and_memory(kind):
    agent = small_agent(Vault, kind=kind, recurrent="gru", recurrent_units=4, sequence_length=4)
    before = [x.numpy() for x in agent.policy.memory.trainable_weights]
    # The env raises on an illegal action.
    assert np.isfinite(agent.fit(Vault, 64, num_envs=2, verbose=0).history["loss"][-1])
    after = agent.policy.memory.trainable_weights
    assert not any(map(np.array_equal, before, after))


def test_mistakes_in_a_class_are_named():
    def made(base=SoftActor, **members):
        return functools.partial(type("Mine", (base,), members), ENV)

    with pytest.raises(TypeError, match=r"subclass of `SoftActor.Settings`"):
        made(Settings=algorithms.OnPolicySettings)
    with pytest.raises(TypeError, match="make_policy` must return a policy"):
        made(make_policy=lambda self: None)()
    with pytest.raises(ValueError, match="has not used its `encoder`"):
        made()(encoder=keras.layers.Dense(3))
    with pytest.raises(ValueError, match="'head' has no weights yet"):
        made(make_networks=lambda self: setattr(self, "x", keras.layers.Dense(1, name="head")))()
    with pytest.raises(TypeError, match="EpsilonGreedySettings"):
        made(make_policy=MunchausenDQN.make_policy)()


@pytest.mark.parametrize(
    ("base", "members", "message"),
    [
        (A2C, {"loss": lambda self, batch: batch.weight}, 'a dict with the key "loss"'),
        (A2C, {"loss": lambda self, batch: {"loss": batch.features}}, r"\(32,\).*\(32, 4\)"),
        (A2C, {"targets": lambda self, rollout: rollout.features}, r"axes, \(16, 2\).*\(32, 4\)"),
        (A2C, {"loss": lambda self, x: self.with_loss(x, {"entropy": x.action})}, r"\(32, 1\)"),
        (SoftActor, {}, 'must also return "td_error"'),
    ],
)
@pytest.mark.slow
def test_mistakes_in_a_loss_are_named(base, members, message):
    settings = {"prioritized": True} if base.replays else {}
    agent = small_agent(ENV, kind=type("Mine", (base,), members), **settings)
    agent.compile(run_eagerly=True)
    with pytest.raises((TypeError, ValueError), match=f"`Mine.*{message}"):
        agent.fit(ENV, 32, num_envs=2, verbose=0)


def test_a_class_cannot_take_a_built_in_ones_place_in_files(tmp_path):
    type("PPO", (A2C,), {})
    small_agent(ENV).save(tmp_path / "agent.keras")
    assert type(keras.saving.load_model(tmp_path / "agent.keras")) is atk.PPO
