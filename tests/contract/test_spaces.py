"""Each space trains, saves and exports with actions that it contains, or is refused by name."""

import functools
import tempfile

import hypothesis
import keras
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from hypothesis import strategies

import agents_tk as atk
import exporters
from exporters.runtime.interface import input_specs
from tests.helpers import Stub, assert_nests_close, small_agent
from tests.toy_envs import TWO, UNIT, Bandit


def check_round_trip(observation_space, action_space, xla=False, kind="PPO", **options):
    """`Bandit` itself asserts that each action in training is legal."""
    make = functools.partial(Bandit, observation_space, action_space, length=3)
    options |= {"initial_log_std": 1.0} if kind in ("PPO", Stub) else {}
    agent = small_agent(make, xla, kind, rollout_length=4, **options)
    assert np.isfinite(agent.fit(make, 32, num_envs=2, verbose=0).history["loss"]).all()
    with tempfile.TemporaryDirectory() as folder:
        agent.save(f"{folder}/agent.keras")
        loaded = keras.saving.load_model(f"{folder}/agent.keras")
        policy = exporters.load_policy(agent.export(folder))
    assert loaded.spec == agent.spec
    batched = batch_space(observation_space, 3)
    batched.seed(0)
    observations = batched.sample()
    actions, _ = policy.act(observations)
    rows = zip(
        iterate(batched, observations), iterate(batch_space(action_space, 3), actions), strict=True
    )
    for observation, from_batch in rows:
        action, _ = agent.act(observation)
        assert action_space.contains(action)
        assert action_space.contains(policy.act(observation, greedy=False)[0])
        for other in (policy.act(observation)[0], loaded.act(observation)[0], from_batch):
            assert_nests_close(other, action, tolerance=1e-3)
    return policy


ANY, DISCRETE, BOUNDED = (
    "PPO or IMPALA or Dreamer",
    "PPO or DQN or PQN or IMPALA or Dreamer",
    "PPO or SAC or TD3 or IMPALA or Dreamer",
)
NESTED = spaces.Dict(a=spaces.Box(-1, 1, ()), b=spaces.Tuple((TWO, spaces.Box(-1, 1, (2, 1)))))
HYBRID = spaces.Tuple((spaces.Discrete(4), spaces.Discrete(4), spaces.Box(0, 50, (1,))))


OBSERVATIONS = spaces.Tuple(
    [
        spaces.Discrete(19, start=2),
        spaces.MultiBinary([5, 4, 5]),
        spaces.Box(0, 9, (2,), np.uint16),
        spaces.Box(0, 1, (3,), bool),
        NESTED,
    ]
)
ACTIONS = [
    (spaces.Discrete(2, start=10), DISCRETE),
    (spaces.MultiBinary([3, 2]), DISCRETE),
    (spaces.Dict(x=spaces.MultiDiscrete([2, 3]), y=TWO), DISCRETE),
    (spaces.Tuple([spaces.Box(-np.inf, np.inf), spaces.Box(0, np.inf)]), ANY),
    (HYBRID, ANY),
    (spaces.MultiBinary(17), ANY),
    (spaces.Box(-0.1, 0.1, (2, 2), np.float64), BOUNDED),
    (spaces.Box(-(10**6), 10**6, (2,), np.int32), BOUNDED),
    (spaces.Dict(x=spaces.Box(2, 7, ()), y=UNIT), BOUNDED),
]


@pytest.mark.parametrize(("action_space", "able"), ACTIONS)
@pytest.mark.slow
def test_an_action_space_is_served_or_refused_by_name(kit, action_space, able):
    spec = atk.EnvSpec.from_spaces(UNIT, action_space)
    if kit.kind not in able:
        with pytest.raises(ValueError, match=f"{kit.kind} needs .*action.* use {able}\\.$"):
            kit.agent(spec)
    # The others' policies handle spaces with the same code.
    elif kit.kind in ("PPO", "DQN", "SAC"):
        assert action_space.contains(kit.agent(spec).act([0.0], greedy=False)[0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["PPO", "DQN", "SAC"])
def test_spaces_that_break_other_toolkits_all_at_once_under_xla(kind):
    actions = spaces.Tuple([space for space, able in ACTIONS if kind in able])
    assert check_round_trip(OBSERVATIONS, actions, True, kind).spec.state == ()


@pytest.mark.parametrize(
    ("kind", "observation_space", "action_space"),
    [
        (Stub, spaces.Discrete(19, start=2), spaces.Discrete(2, start=10)),
        ("PQN", spaces.MultiBinary([5, 4, 5]), spaces.MultiBinary([3, 2])),
        ("TD3", NESTED, spaces.Box(-(10**6), 10**6, (2,), np.int32)),
    ],
)
@pytest.mark.slow
def test_such_spaces_on_their_own(kind, observation_space, action_space):
    policy = check_round_trip(observation_space, action_space, kind=kind)
    assert policy.spec.state == ()
    if observation_space is NESTED:
        names = [name for name, _ in input_specs(policy.spec)]
        assert names == ["observation/a", "observation/b/0", "observation/b/1"]


# Replay keeps a large image on the host, as a stack of frames or whole.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kit", "shape"),
    [("DQN", (3, 84, 84)), ("SAC", (84, 84, 3))],
    indirect=["kit"],
)
def test_images(kit, shape):
    space = spaces.Box(0, 255, shape, np.uint8)
    policy = check_round_trip(space, kit.action_space, kind=kit.kind, batch_size=4)
    assert policy.spec.observation.dtype == np.uint8


@pytest.mark.slow
def test_keys_that_tensorflow_cannot_save_are_renamed_apart():
    space = spaces.Dict(dict.fromkeys(["a b", "a-b", "A_b", "ö"], UNIT))
    policy = check_round_trip(space, TWO, kind=Stub)
    names = [name for name, _ in input_specs(policy.spec)]
    assert [name.removeprefix("observation/") for name in names] == ["A_b", "a_b_", "a-b__", "_"]


def test_unbounded_actions_are_not_given_bounds():
    huge = np.finfo(np.float32).max
    space = spaces.Box(
        np.float32([-np.inf, 5, -np.inf, -huge]), np.float32([np.inf, np.inf, -2, huge])
    )
    policy = atk.PPO(atk.EnvSpec.from_spaces(UNIT, space)).policy
    actions = policy.to_env(np.float32([[1e4] * 4, [-1e4] * 4]))
    assert actions.numpy().tolist() == [[1e4, 10_005, -2, 1e4], [-1e4, 5, -10_002, -1e4]]


def test_each_category_has_its_own_feature():
    space = spaces.MultiDiscrete([2, 3], start=[-1, 4])
    encoder = atk.PPO(atk.EnvSpec.from_spaces(space, TWO)).policy.encoder
    assert encoder(np.array([[-1, 6], [0, 4]])).numpy().tolist() == [
        [1, 0, 0, 0, 1],
        [0, 1, 1, 0, 0],
    ]


shapes = strategies.lists(strategies.integers(1, 3), max_size=3).map(tuple)
sizes = strategies.integers(1, 5)
float_boxes = strategies.builds(
    lambda bounds, shape, dtype: spaces.Box(dtype(bounds[0]), dtype(bounds[1]), shape, dtype),
    strategies.sampled_from(
        [(-1, 1), (0.1, 0.3), (2, 2), (-np.inf, np.inf), (-np.inf, 3), (990, 1010)]
    ),
    shapes,
    strategies.sampled_from([np.float16, np.float32, np.float64]),
)
integer_boxes = strategies.builds(
    spaces.Box,
    strategies.integers(0, 3),
    strategies.sampled_from([3, 127]),
    shapes,
    strategies.sampled_from([np.int8, np.uint8, np.int16, np.uint32, np.int64, np.uint64]),
)
leaves = strategies.one_of(
    float_boxes,
    integer_boxes,
    strategies.builds(spaces.Discrete, sizes, start=strategies.integers(-9, 9)),
    strategies.lists(sizes, min_size=1, max_size=3).map(spaces.MultiDiscrete),
    strategies.just([[2, 3], [4, 1]]).map(lambda n: spaces.MultiDiscrete(n, np.int32, start=n)),
    shapes.filter(len).map(spaces.MultiBinary),
)
keys = strategies.sampled_from(
    ["a", "A", "b-2", "b_2", "0", "10", "with space", "größe", "_x", "keys"]
)
nested_spaces = strategies.recursive(
    leaves,
    lambda children: (
        strategies.lists(children, min_size=1, max_size=3).map(spaces.Tuple)
        | strategies.dictionaries(keys, children, min_size=1, max_size=3).map(
            lambda d: spaces.Dict(**d)
        )
    ),
    max_leaves=6,
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Casting input x")
@hypothesis.settings(
    max_examples=2,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)
@hypothesis.given(*[nested_spaces.filter(lambda space: spaces.flatdim(space) > 3)] * 2)
def test_random_nested_spaces(observation_space, action_space):
    assert check_round_trip(observation_space, action_space).spec.action_mask == ()
