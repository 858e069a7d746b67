"""`frame_stack` must be the same as Gymnasium's wrapper around the env, but for the export."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TimeLimit

import agents_tk as atk
import exporters
from agents_tk.collectors.workers import _for_replay
from agents_tk.core.tensors import merge_axes
from tests import internals
from tests.helpers import all_weights, assert_nests_close, same_weights, small_agent, stub_agent
from tests.simulating import disturb
from tests.toy_envs import Bandit, TensorCounter

FRAMES = 3
VECTOR, AMOUNT = spaces.Box(1, 2, (2,)), spaces.Box(-1, 1, (1,))
IMAGE = spaces.Box(0, 255, (6, 7, 3), np.uint8)
NESTED = spaces.Dict(
    {
        "a vector": VECTOR,
        "choice": spaces.Discrete(3, start=2),
        "flags": spaces.MultiBinary(2),
        "image": IMAGE,
        "switch": spaces.Box(0, 1, (), bool),
    }
)


class Ragged(Bandit):
    """Masks one of three actions, and ends its episodes by chance."""

    def __init__(self, observation_space, action_space=None):
        super().__init__(observation_space, action_space or spaces.Discrete(3), length=99)
        self.reward = lambda _, action: np.sum(action)
        if action_space is None:
            self.action_masks = lambda: np.arange(3) != self.time % 3

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward, self.np_random.random() < 0.15, False, {}


def ragged(*arguments, stacked=False):
    env = TimeLimit(Ragged(*arguments), 5)
    return FrameStackObservation(env, FRAMES) if stacked else env


def twins(spaces, kind, **settings):
    """Returns an agent that stacks and one whose env does, each with its env."""
    envs = [functools.partial(ragged, *spaces, stacked=x) for x in (False, True)]
    # Only the statistics differ: the wrapper's agent would have some for each frame.
    settings |= {"normalize_observations": False, "rollout_length": 4, "recurrent_units": 4}
    return [
        (small_agent(env, kind=kind, frame_stack=frames, **settings), env)
        for env, frames in zip(envs, (FRAMES, 1), strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "spaces", "settings"),
    [
        ("PPO", [VECTOR], {}),
        ("PQN", [VECTOR], {"recurrent": "gru", "sequence_length": 3}),
        ("DQN", [NESTED], {"n_step": 3, "prioritized": True, "pixel_storage": "host"}),
        ("TD3", [VECTOR, AMOUNT], {"recurrent": "gru", "n_step": 2, "sequence_length": 3}),
    ],
)
def test_it_learns_the_weights_that_a_stacking_env_gives(kind, spaces, settings):
    pair = twins(spaces, kind, **settings)
    first = pair[0][0].policy.get_weights()
    for agent, env in pair:
        agent.fit(env, 96, num_envs=2, verbose=0)
    assert_nests_close(*(agent.policy.get_weights() for agent, _ in pair))
    assert not same_weights(first[1:], pair[0][0].policy.get_weights()[1:])


@pytest.mark.slow
@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_cloning_gives_the_weights_that_stacked_demonstrations_give(recurrent):
    generator = np.random.default_rng(0)
    pair = twins([VECTOR, AMOUNT], "PPO", recurrent=recurrent, sequence_length=2)
    episodes = [(generator.random((n, 2)), generator.random((n, 1))) for n in (1, 5, 7)]
    by_hand = [(stacks(observations), actions) for observations, actions in episodes]
    for (agent, _), given in zip(pair, (episodes, by_hand), strict=True):
        atk.imitate(agent, given, epochs=2, batch_size=4, validation_split=0, verbose=0)
    assert_nests_close(*(agent.policy.get_weights() for agent, _ in pair))


def stacks(episode):
    places = np.arange(len(episode))[:, None] + np.arange(1 - FRAMES, 1)
    return np.asarray(episode)[np.maximum(places, 0)]


def test_acting_and_learning_see_the_stack_that_is_made_by_hand():
    env = TensorCounter(length=4, terminate=False, truncate=True)
    agent = stub_agent(env, frame_stack=FRAMES, normalize_observations=False)
    policy, expected = agent.policy, np.float32(stacks(range(5)))
    agent.collect(env, 2, num_envs=1)
    rollout = agent.collect(env, 6, num_envs=1)
    data, times = rollout.transitions, np.array([2, 3, 0, 1, 2, 3])
    features, after = policy.unroll(data.step, rollout.policy_state)
    np.testing.assert_array_equal(features, expected[times])
    # At the time limit too, the successor ends the same episode's stack.
    successors, _ = policy.features(merge_axes(data.next_step), after)
    np.testing.assert_array_equal(successors, expected[times + 1])
    state = rollout.policy_state
    for row, time in enumerate(times):
        step = tf.nest.map_structure(lambda x, row=row: x[row], data.step)
        features, state = policy.features(step, state)
        np.testing.assert_array_equal(features[0], expected[time])


@pytest.mark.parametrize(
    ("space", "join"),
    [
        (VECTOR, np.concatenate),
        (spaces.Discrete(9), np.array),
        (IMAGE, lambda frames: np.concatenate(frames, 2)),
        (spaces.Box(0, 255, (3, 6, 6), np.uint8), np.concatenate),
        (spaces.Box(0, 255, (16, 17), np.uint8), lambda frames: np.stack(frames, 2)),
    ],
)
def test_a_users_encoder_gets_the_frames_joined_in_their_own_dtype(space, join):
    class Spy(keras.layers.Flatten):
        def call(self, inputs):
            given.append(inputs)
            return super().call(inputs)

    given = []
    settings = {"frame_stack": FRAMES, "normalize_observations": False}
    policy = stub_agent(Bandit(space), encoder=Spy(), **settings).policy
    space.seed(0)
    state, episode = policy.initial_state(1), [space.sample(), space.sample()]
    for observation in episode:
        state = policy.serve(tf.constant(observation)[None], state, (), None)[1]
    np.testing.assert_array_equal(given[-1][0], join([episode[0], *episode]), strict=True)


def test_frames_share_their_statistics_and_the_critics_keys_are_not_stacked():
    space = spaces.Dict(seen=VECTOR, privileged=spaces.Box(0, 1, (5,)))
    policy = stub_agent(Bandit(space), frame_stack=FRAMES, privileged=True).policy
    assert list(policy.spec.state["frames"]) == ["seen"]
    rows = {"seen": tf.constant([[1.0, 1], [3, 5]]), "privileged": tf.zeros((2, 5))}
    policy.normalizer.update(rows, tf.ones(2))
    step = policy.example_step(2)._replace(observation=rows, first=tf.zeros(2, tf.bool))
    state = policy.features(step, policy.initial_state(2))[1]
    step = step._replace(observation=rows | {"seen": rows["seen"][::-1]})
    features = policy.features(step, state)[0]
    np.testing.assert_allclose(features[0], [-1, -1, -1, -1, 1, 1])
    assert policy.value(features, rows).shape == (2,)


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 4])
def test_replay_keeps_each_image_once(length):
    env = Bandit(spaces.Box(0, 255, (40, 40), np.uint8), length=100)
    agent = small_agent(env, kind="DQN", frame_stack=4, rollout_length=length, warmup_steps=99)
    for _ in range(20 // length):
        agent.replay_buffer().add(agent.collect(env, length))
    columns = internals.columns_of(agent.buffer())
    images = columns.step.observation, columns.next_step.observation, columns.extras["frames"]
    stored = {id(frame) for column in images for frame in internals.frames_of(column)}
    assert len(stored) == 20 + 1 + 1  # The last successor, and the zeros of the first state.


def test_a_workers_broken_rollout_keeps_its_frames():
    env = Bandit(IMAGE, length=3)
    agent = small_agent(env, kind="DQN", frame_stack=FRAMES)
    agent.collect(env, 1)
    rollout = tf.nest.map_structure(np.asarray, agent.collect(env, 3))
    data = _for_replay(rollout, is_broken=True).transitions
    assert data.step.first[:, 0].tolist() == [True, False, True]
    assert data.step.memory["has_frames"][:, 0].tolist() == [1, 1, 0]
    np.testing.assert_array_equal(data.step.memory["frames"][:2], data.extras["frames"][:2])


@pytest.mark.slow
def test_the_export_takes_single_observations(tmp_path):
    (agent, env), (twin, wrapped) = twins([NESTED, spaces.Box(-np.inf, np.inf, (1,))], "PPO")
    disturb(agent, 0)
    twin.policy.set_weights(agent.policy.get_weights())
    agent.save(tmp_path / "agent.keras")
    version = keras.saving.load_model(tmp_path / "agent.keras").export(tmp_path / "model")
    policy, env, wrapped, actions = exporters.load_policy(version), env(), wrapped(), []
    assert policy.spec.state["frames"]["image"].dtype == np.uint8
    for seed in range(2):
        observation, stack, state = env.reset(seed=seed)[0], wrapped.reset(seed=seed)[0], None
        for _ in range(4):
            action, state = policy.act(observation, state)
            assert_nests_close(action, twin.act(stack)[0])
            assert_nests_close(state["frames"], {key: x[1:] for key, x in stack.items()})
            observation, stack = env.step(action)[0], wrapped.step(action)[0]
            actions.append(action.item())
    assert len(set(actions)) == 8
    for form in ("litert", "onnx"):  # Each is checked against the export as it is written.
        exporters.convert_policy(version, tmp_path, form)


@pytest.mark.slow
def test_a_checkpoint_resumes_bit_for_bit(tmp_path):
    env, options = TensorCounter(length=7), {"num_envs": 2, "verbose": 0}
    agent = small_agent(env, xla=True, kind="DQN", frame_stack=FRAMES, rollout_length=4)
    agent.fit(env, 32, callbacks=[atk.callbacks.Checkpoint(tmp_path)], **options)
    agent.fit(env, 32, **options)
    expected = all_weights(agent)
    atk.CheckpointManager(tmp_path).load_checkpoint(agent).fit(env, 32, **options)
    assert same_weights(all_weights(agent), expected)


@pytest.mark.parametrize(("kind", "env"), [("Dreamer", "CartPole-v1"), ("AlphaZero", "tictactoe")])
def test_agents_with_no_use_for_it_refuse_it(kind, env):
    with pytest.raises(ValueError, match="eave `frame_stack` out"):
        getattr(atk, kind)(env, frame_stack=2)
