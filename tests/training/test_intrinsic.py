import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import agents_tk as atk
import exporters
from agents_tk.core.randomness import hash_rows
from agents_tk.networks.intrinsic import EntropyReduction, VisitCounts
from agents_tk.settings.shared import AgentSettings
from tests.helpers import all_weights, same_weights, small_agent, value_of
from tests.toy_envs import TWO, UNIT, TensorCounter


def table(kind, space=TWO, **settings):
    return kind(atk.EnvSpec.from_spaces(space, TWO), AgentSettings(**settings), seed=0)


def codes(*numbers):
    return np.int32(numbers)[:, None]


def entropy(*tallies):
    chances = (np.pad(tallies, (0, 8 - len(tallies))) + 1 / 8) / (sum(tallies) + 1)
    return -np.sum(chances * np.log(chances))


def test_counts_pay_one_over_the_root_and_skip_filler_rows(run):
    counts, after = table(VisitCounts), codes(5, 5, 7, 5)
    weights = np.float32([1, 1, 1, 0])
    assert run(counts.record, after, after, after, weights) == pytest.approx([2**-0.5] * 2 + [1, 0])
    assert run(counts.record, after, after, after, weights) == pytest.approx([0.5, 0.5, 2**-0.5, 0])


def test_entropy_reduction_shares_the_fall_among_equal_steps(run):
    rewards = table(EntropyReduction)
    found = run(rewards.record, codes(0, 0, 0), codes(0, 0, 1), codes(3, 3, 3), np.ones(3, "f"))
    twice, once = math.log(8) - entropy(2), math.log(8) - entropy(1)
    assert found == pytest.approx([twice / 2, twice / 2, once], rel=1e-5)


def test_entropy_reduction_pays_for_what_can_be_learnt_and_not_for_noise():
    rewards, noise = table(EntropyReduction), np.random.default_rng(0).integers(10**6, size=400)
    same, ones = codes(*[0] * 400), tf.ones(400)
    assert np.sum(rewards.record(same, same, same, ones)) > 2
    assert np.sum(rewards.record(same + 1, same, codes(*noise), ones)) < 0.05


def test_hashes_spread_evenly_and_depend_on_order():
    grid = np.stack(np.meshgrid(range(32), range(32)), -1).reshape(-1, 2).astype(np.int32)
    # 1,024 balls in 131,072 urns collide about 4 times.
    assert len(set(hash_rows(grid, 2**17).numpy())) > 1010
    assert np.bincount(hash_rows(grid, 8)).min() > 95


def test_near_floats_are_one_state_and_integers_are_exact():
    counts = table(VisitCounts, spaces.Tuple((spaces.Discrete(9), UNIT)), hash_bits=32)
    observation = np.array([1, 1, 1, 2]), np.float32([[0.3], [0.30001], [0.9], [0.3]])
    found = counts.code(observation, observation).numpy()
    assert [(found[0] == row).all() for row in found[1:]] == [True, False, False]


@pytest.mark.parametrize(
    ("kind", "bonus"),
    [
        ("PPO", "counts"),
        ("DQN", "entropy_reduction"),
    ],
)
@pytest.mark.slow
def test_a_bonus_is_logged_apart_saved_and_kept_out_of_the_export(kind, bonus, tmp_path):
    env = TensorCounter()
    agent = small_agent(env, kind=kind, xla=kind == "DQN", intrinsic_reward=bonus)
    history = agent.fit(env, 768, validation_env=env, verbose=0).history
    assert set(history["episode_return"] + history["val_episode_return"]) == {3}
    assert history["intrinsic_reward"][0] > history["intrinsic_reward"][-1] > 0
    assert agent.intrinsic.table.numpy().sum() == 768
    if kind == "PPO":
        agent.save(tmp_path / "agent.keras")
        loaded = keras.saving.load_model(tmp_path / "agent.keras")
        assert same_weights(all_weights(loaded), all_weights(agent))
        path = agent.export(tmp_path)
        shapes = [shape for _, shape in tf.train.list_variables(f"{path}/variables/variables")]
        assert max(map(math.prod, shapes)) < 1000
        assert atk.evaluate(exporters.load_policy(path), env)["episode_return"] == 3


def test_the_bonus_is_added_after_clipping_and_is_learnt_from():
    env = TensorCounter(length=1)
    options = {"intrinsic_reward": "counts", "reward_clip": 0.5, "normalize_rewards": False}
    agent = small_agent(env, learning_rate=0.01, update_epochs=30, **options)
    # So many visits that a few more change nothing, and each pays 1.
    agent.intrinsic.table.assign(np.full(2**17, 1e6))
    agent.set_parameter("intrinsic_coefficient", 1000)
    history = agent.fit(env, 2048, verbose=0).history
    assert history["intrinsic_reward"][-1] == pytest.approx(1, abs=0.01)
    assert value_of(agent, [0]) == pytest.approx(1.5, abs=0.05)
