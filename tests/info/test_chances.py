"""`log_probability` against the frequencies of 20,000 draws, by the method of the benchmark."""

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import agents_tk as atk
import exporters
from benchmarks.propensities import DRAWS, LIMIT, compare, draw, measure
from tests.every_agent import make
from tests.games.test_search_by_chance import Gamble
from tests.toy_envs import UNIT, Bandit

SHOWN = np.float32([0.7])
PAIR = spaces.MultiDiscrete([2, 3], start=[5, -1])
HYBRID = spaces.Dict(dial=spaces.Box(2, 7, (1,)), door=spaces.Discrete(3, start=1))
WIDE = spaces.Box(-50, 400, (1,), np.int32)


def scrambled(agent, size=0.5):
    """A new policy is nearly uniform, and would hide most mistakes."""
    generator = np.random.default_rng(0)
    for weight in agent.policy.trainable_weights:
        weight.assign(generator.normal(0, size, weight.shape))
    if hasattr(agent.policy, "epsilon"):
        agent.policy.epsilon.assign(0.3)
    return agent


def agent_for(kind, action_space, masked=False, **settings):
    return make(kind, atk.EnvSpec.from_spaces(UNIT, action_space, masked), **settings)


def assert_true_chances(policy, spec, observation=SHOWN, state=None, mask=None):
    found = measure(policy, spec, observation, state, mask)
    assert found.errors < LIMIT, found
    assert found.cells > 1
    assert found.covered > 0.85


@pytest.mark.parametrize(
    ("kind", "action_space", "mask", "settings"),
    [
        ("PPO", spaces.Discrete(4, start=-2), [1, 0, 1, 1], {"recurrent": "lstm"}),
        ("PPO", PAIR, [0, 0, 1, 0, 1], {}),
        ("PPO", HYBRID, [1, 1, 0], {"autoregressive": True}),
        ("PPO", spaces.Tuple([WIDE, spaces.MultiBinary(2)]), None, {}),
        ("IMPALA", spaces.Box(np.float32([0, -np.inf]), np.inf), None, {}),
        ("DQN", PAIR, [1, 1, 1, 0, 1], {"quantiles": 3, "dueling": True}),
        ("PQN", spaces.Discrete(3), None, {}),
        ("SAC", spaces.Tuple([spaces.Box(-3, 9, ()), spaces.Box(0, 1, (1,))]), None, {}),
        ("SAC", WIDE, None, {}),
        ("TD3", spaces.Box(0.1, 0.7, (1,), np.float64), None, {"exploration_noise": 0.8}),
        pytest.param("Dreamer", HYBRID, [1, 0, 1], {}, marks=pytest.mark.slow),
    ],
)
def test_each_policy_and_space(kind, action_space, mask, settings):
    agent = scrambled(agent_for(kind, action_space, mask is not None, **settings))
    state = agent.act(SHOWN, None, mask)[1] if "recurrent" in settings else None
    assert_true_chances(agent, agent.spec.action, SHOWN, state, mask and np.array(mask))


def test_the_comparison_notices_chances_that_are_a_tenth_off():
    agent = scrambled(agent_for("PPO", UNIT))
    (pilot, _), (actions, chances) = (draw(agent, SHOWN, None, None, n) for n in (2000, DRAWS))
    assert compare(agent.spec.action, actions, chances, pilot).errors < LIMIT
    assert compare(agent.spec.action, actions, chances + 0.1, pilot).errors > LIMIT


@pytest.mark.parametrize("low", [-1, 100])
def test_a_tanh_that_float32_rounds_to_a_bound_has_the_mass_of_its_tail(low):
    inputs, constant = keras.Input((1,)), keras.initializers.Constant
    heads = [keras.layers.Dense(1, None, True, "zeros", constant(x))(inputs) for x in (4, 2)]
    agent = agent_for("SAC", spaces.Box(low, low + 2, (1,)), actor=keras.Model(inputs, heads))
    actions, chances = draw(agent, SHOWN, None, None, DRAWS)
    for bound in (low, low + 2):
        on_bound = actions[:, 0] == bound
        mass = np.exp(np.median(chances[on_bound]))
        assert abs(on_bound.mean() - mass) < LIMIT * np.sqrt(mass * (1 - mass) / DRAWS)


def test_td3_without_noise_is_certain():
    agent = agent_for("TD3", UNIT, exploration_noise=0.0)
    assert agent.act_with_info(SHOWN, greedy=False)[2]["log_probability"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["PPO", "SAC"])
def test_an_export_gives_the_chance_of_the_bare_envs_action(kind, tmp_path):
    def make_env():
        env = Bandit(UNIT, spaces.Box(10, 50, (1,)))
        env = gymnasium.wrappers.RescaleAction(env, np.float32(-0.5), np.float32(0.5))
        clip = gymnasium.wrappers.TransformAction
        return clip(env, lambda x: np.clip(x, -0.5, 0.25), UNIT)

    exporters.PolicySaver(scrambled(make(kind, make_env)).policy, seed=0).save(tmp_path / "policy")
    policy = exporters.load_policy(tmp_path / "policy")
    assert len(policy.folded_wrappers) == 2
    assert_true_chances(policy, exporters.ArraySpec((1,), "float32", 10, 40))


@pytest.mark.slow
def test_dreamer_averages_over_its_latents():
    agent = scrambled(agent_for("Dreamer", spaces.Discrete(3)), 1.0)
    policy = agent.policy
    step = policy.example_step(1)._replace(observation=tf.constant(SHOWN[None]))
    # Two latents of 8 classes have few enough values to sum over.
    hidden, posterior = np.split(policy.features(step, policy.initial_state(1))[0][0], [8])
    latents = np.eye(8, dtype="f4")[np.indices((8, 8)).reshape(2, -1).T].transpose(0, 2, 1)
    weights = (latents * posterior.reshape(8, 2)).sum(1).prod(1)
    features = np.hstack([np.tile(hidden, (64, 1)), latents.reshape(64, -1)])
    each = tf.nn.softmax(policy.scores(features)).numpy()
    exact = weights @ each
    spread = np.sqrt(weights @ (each - exact) ** 2)
    assert spread.max() > 0.05

    action, _, info = agent.act_with_info(np.tile(SHOWN, (2000, 1)), greedy=False)
    found = info["probabilities"]
    np.testing.assert_allclose(
        found[np.arange(2000), action], np.exp(info["log_probability"]), 1e-5
    )
    assert (np.abs(found.mean(0) - exact) < LIMIT * found.std(0) / np.sqrt(2000)).all()
    assert (found.std(0) < spread / 3).all()
    np.testing.assert_allclose(agent.act_with_info(SHOWN)[2]["probabilities"], exact, atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("simulations", [0, 6])
def test_alphazero_in_a_game_of_chance(simulations):
    agent = scrambled(atk.AlphaZero(Gamble(0.6, risk=0.3, prize=1.0), seed=0, hidden_units=[8]))
    assert_true_chances(agent.with_search(simulations), agent.spec.action, np.float32(0))
