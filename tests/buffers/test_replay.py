"""Each kind of buffer against a model made of plain lists."""

import collections

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies

from agents_tk.buffers import memory_limits
from agents_tk.buffers.replay import ReplayBuffer
from agents_tk.core.types import TimeStep, Transition
from agents_tk.settings.replay import DQNSettings
from tests import internals

DISCOUNT = 0.5
Row = collections.namedtuple("Row", "number episode first terminated truncated valid")


def play(rng, num_envs, length):
    """Returns each env's rows, with ends, restarts and padding rows at random."""
    streams = []
    for env in range(num_envs):
        rows, episode, first, padding = [], 0, True, False
        for time in range(length):
            terminated, truncated = (rng.random(2) < 0.12) & (not padding)
            number = 1 + time * num_envs + env
            rows.append(Row(number, episode, first, terminated, truncated, not padding))
            ended = terminated or truncated
            breaks = ended or padding or rng.random() < 0.05
            padding = ended and rng.random() < 0.5
            episode, first = episode + breaks, breaks and not padding
        streams.append(rows)
    return streams


def transitions(streams, start, stop, shape):
    """Every field of a row tells its number. An image is a stack of frames that count up."""
    number, _, first, terminated, truncated, valid = np.array(streams)[:, start:stop].T

    def step(value, first):
        image = value[..., None, None, None] + np.zeros(shape, int)
        image += np.arange(shape[0])[:, None, None] if shape[0] < 5 else np.arange(shape[2])
        observation = {"image": np.uint8(image), "number": np.float32(value)}
        return TimeStep(observation, (), first.astype(bool))

    flags = terminated.astype(bool), truncated.astype(bool)
    rows = Transition(
        step(number, first),
        np.int32(number),
        np.float32(number),
        *flags,
        step(-number, 0 * first),
        {"hidden": np.float32(number)},
        valid.astype(bool),
    )
    return tf.nest.map_structure(tf.constant, rows)


def make_buffer(streams, shape=(2, 5, 5), host_images=None, **settings):
    example = tf.nest.map_structure(lambda x: x[0, 0], transitions(streams, 0, 1, shape))
    settings = DQNSettings(discount=DISCOUNT, warmup_steps=0, **settings)
    return ReplayBuffer(example, len(streams), settings, host_images or {})


def check_against_lists(sample, kept, settings, shape):
    """`kept` has the rows of each env that should be stored. Returns the numbers drawn."""
    batch, n_step = settings["batch_size"], settings["n_step"]
    length, burn_in = (
        (settings["sequence_length"], settings["burn_in"]) if settings["recurrent"] else (1, 0)
    )
    sample = tf.nest.map_structure(np.asarray, sample)
    places = {row.number: (rows, index) for rows in kept for index, row in enumerate(rows)}
    for column, number in enumerate(sample.action[:batch]):
        rows, index = places[number]
        weights = sample.weight[column::batch]
        if not rows[index].valid:
            assert not weights.any()
            continue
        later = [row for row in rows[index:] if row.episode == rows[index].episode]
        earlier = [row for row in rows[:index] if row.episode == rows[index].episode]
        earlier = earlier[max(0, len(earlier) - burn_in) :]
        assert (weights > 0).tolist() == [time < len(later) for time in range(length)]
        assert sample.state["hidden"][column] == [*earlier, *later][0].number
        if burn_in:
            real = sample.burn_in.observation["number"][sample.burn_in_real[:, column], column]
            assert real.tolist() == [row.number for row in earlier]
        shown = sample.steps.observation["number"]
        assert shown[: len(later), column].tolist() == [row.number for row in later[: len(shown)]]
        for time, row in enumerate(later[:length]):
            window, flat = later[time : time + n_step], time * batch + column
            reward = sum(DISCOUNT**ahead * one.number for ahead, one in enumerate(window))
            assert (sample.action[flat], sample.reward[flat]) == (row.number, reward)
            assert sample.discount[flat] == (not window[-1].terminated) * DISCOUNT ** len(window)
            assert sample.next_step.observation["number"][flat] == -window[-1].number
            if settings["recurrent"]:
                assert shown.ravel()[sample.last_row[flat]] == window[-1].number
    for step in (sample.steps, sample.next_step):
        frames = np.arange(2)[:, None, None] if shape[0] == 2 else np.arange(2)
        image = np.int64(step.observation["number"])[..., None, None, None] + frames
        assert step.observation["image"].dtype == np.uint8
        assert (step.observation["image"] == np.uint8(image)).all()
    return set(sample.action[:batch].tolist())


def compare_with_lists(seed, num_envs, rows, chunks, storage, wrap=lambda f: f, **settings):
    shape, host_images = storage
    streams = play(np.random.default_rng(seed), num_envs, sum(chunks))
    settings["batch_size"] = 128
    buffer = make_buffer(streams, shape, host_images, replay_capacity=rows * num_envs, **settings)
    add, sample, written = wrap(buffer.add), wrap(lambda seed: buffer.sample(seed, DISCOUNT)), 0
    for chunk in chunks:
        add(transitions(streams, written, written + chunk, shape))
        written += chunk
        kept = [stream[max(0, written - rows) : written] for stream in streams]
        assert buffer.size() == sum(map(len, kept))
        drawn = check_against_lists(sample(tf.constant([seed, written])), kept, settings, shape)
    if settings["prioritized"]:
        assert drawn == {row.number for stream in kept for row in stream if row.valid}
    else:
        assert len(drawn) > 0.8 * buffer.size().numpy()


DEVICE = ((2, 5, 5), {})
STORAGES = [DEVICE, ((2, 5, 5), {0: 0}), ((5, 5, 2), {0: 2}), ((5, 5, 2), {0: None})]


@pytest.mark.parametrize(
    ("before", "after", "length", "storage"),
    [(3, 1, 5, DEVICE), (1, 4, 9, STORAGES[1]), (2, 3, 17, DEVICE), (5, 2, 7, STORAGES[2])],
)
def test_regrouping_keeps_steps_and_priorities_and_joins_no_streams(before, after, length, storage):
    settings = {"batch_size": 512, "n_step": 3, "sequence_length": 3, "burn_in": 2}
    settings |= {"recurrent": "gru", "prioritized": True, "replay_capacity": 22}
    streams, shape = play(np.random.default_rng(0), before, length), storage[0]
    old = make_buffer(streams, *storage, **settings)
    for time in range(length):
        old.add(transitions(streams, time, time + 1, shape))
    slots = tf.range(old.size())
    internals.priorities_of(old).set(slots, internals.columns_of(old).reward.read(slots))
    new = old.regrouped(after)

    size, columns = int(new.size()), internals.columns_of(new)
    numbers, valid = (x.read(tf.range(size)).numpy() for x in (columns.action, columns.valid))
    rows = {row.number: (env, row) for env, stream in enumerate(streams) for row in stream}
    newest = sorted(rows)[-min(int(old.size()), -(-22 // after) * after) :]
    assert sorted(numbers[valid]) == [number for number in newest if rows[number][1].valid]
    assert (
        internals.priorities_of(new).get(tf.range(size)).numpy().tolist()
        == (numbers * valid).tolist()
    )
    kept = [
        [row._replace(episode=(env, row.episode)) for env, row in map(rows.get, column[real])]
        for column, real in zip(*(x.reshape(-1, after).T for x in (numbers, valid)), strict=True)
    ]
    check_against_lists(new.sample([0, 0], DISCOUNT), kept, settings, shape)


@pytest.mark.slow
@hypothesis.settings(max_examples=60, deadline=None, derandomize=True, database=None)
@hypothesis.given(
    seed=strategies.integers(0, 10**6),
    num_envs=strategies.integers(1, 3),
    rows=strategies.integers(4, 12),
    chunks=strategies.lists(strategies.integers(1, 4), min_size=1, max_size=7),
    storage=strategies.sampled_from(STORAGES),
    n_step=strategies.integers(1, 5),
    prioritized=strategies.booleans(),
    recurrent=strategies.sampled_from([None, "gru"]),
    sequence_length=strategies.integers(1, 6),
    burn_in=strategies.integers(0, 5),
)
def test_windows_stay_in_their_episode_env_and_stored_rows(**options):
    compare_with_lists(**options)


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.slow
def test_windows_are_the_same_under_xla(prioritized):
    options = {"n_step": 3, "recurrent": "gru", "sequence_length": 3, "burn_in": 2}
    wrap = tf.function(jit_compile=True, autograph=False)
    compare_with_lists(0, 2, 9, [4] * 6, DEVICE, wrap, prioritized=prioritized, **options)


def test_each_step_of_an_episode_counts_alike_in_sequences():
    streams = [[Row(1 + time, 0, time % 5 == 0, time % 5 == 4, False, True) for time in range(10)]]
    options = {"recurrent": "gru", "sequence_length": 3, "burn_in": 1, "batch_size": 20_000}
    buffer = make_buffer(streams, replay_capacity=10, **options)
    buffer.add(transitions(streams, 0, 10, (2, 5, 5)))
    sample = buffer.sample([0, 0], DISCOUNT)
    assert np.bincount(sample.action, sample.weight)[1:] == pytest.approx([0.1] * 10, abs=0.008)


def test_priorities_set_the_chances_and_importance_weights_undo_them():
    streams = [[Row(number, 0, False, False, False, True) for number in range(1, 5)]]
    exponents = {"priority_exponent": 0.5, "importance_exponent": 1.0}
    buffer = make_buffer(streams, prioritized=True, batch_size=1000, replay_capacity=8, **exponents)
    buffer.add(transitions(streams, 0, 3, (2, 5, 5)))
    sample = buffer.sample([0, 0], DISCOUNT)
    buffer.update_priorities(sample, tf.gather([0.0, 1.0, -4.0, 9.0], sample.action))
    buffer.add(transitions(streams, 3, 4, (2, 5, 5)))
    sample = buffer.sample([0, 1], DISCOUNT)
    # The priorities are 1, 2 and 3, and the newest step has the highest.
    assert np.bincount(sample.action)[1:] == pytest.approx([111, 222, 333, 333], abs=2)
    assert np.bincount(sample.action, sample.weight)[1:] == pytest.approx([1 / 9] * 4, abs=0.002)


def test_a_capacity_that_cannot_fit_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr(memory_limits, "free_host_bytes", lambda: 2 * 10**9)
    streams, options = play(np.random.default_rng(0), 1, 1), {"replay_capacity": 10**6}
    with pytest.raises(
        ValueError, match=r"1,000,000 needs 56\.5 GB of memory, and 2\.0 GB is free"
    ):
        make_buffer(streams, (4, 84, 84), **options)
    with pytest.raises(ValueError, match=r"needs 7\.3 GB"):
        make_buffer(streams, (4, 84, 84), {0: 0}, **options)
