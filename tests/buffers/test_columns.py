import numpy as np
import pytest
import tensorflow as tf

from agents_tk.buffers import columns
from agents_tk.buffers.columns import DeviceColumn, Frames, HostColumn
from tests import internals


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize("chunk", [1, 5])
def test_each_frame_is_stored_once_and_freed_with_its_last_row(axis, chunk):
    film = np.random.default_rng(0).integers(256, size=(64, 6, 6), dtype=np.uint8)
    stacks = np.stack([np.moveaxis(film[time : time + 4], 0, axis) for time in range(61)])
    frames = Frames(tf.constant(stacks[0]), axis)
    now, following = HostColumn(20, frames), HostColumn(20, frames)
    for start in range(0, 60, chunk):
        times = np.arange(start, start + chunk)
        now.write(times % 20, stacks[times])
        following.write(times % 20, stacks[times + 1])
    stored = {id(frame) for column in (now, following) for frame in internals.frames_of(column)}
    assert len(stored) == 20 + 4
    np.testing.assert_array_equal(now.read(tf.range(20)), stacks[40:60])
    np.testing.assert_array_equal(following.read(tf.range(20)), stacks[41:61])


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint8, bool])
@pytest.mark.parametrize("count", [0, 23])
def test_a_column_is_saved_and_loaded_a_few_rows_at_a_time(dtype, count, tmp_path, monkeypatch):
    rows = np.random.default_rng(0).integers(3, size=(30, 2, 4)).astype(dtype)
    full, empty = (DeviceColumn(30, tf.constant(rows[0])) for _ in range(2))
    full.write(tf.range(30), rows)
    monkeypatch.setattr(columns, "BYTES_AT_ONCE", 64)
    sizes = []
    for column, name in [(full, "read"), (empty, "write")]:

        def spy(slots, *values, method=getattr(column, name)):  # noqa: B008
            sizes.append(len(slots))
            return method(slots, *values)

        monkeypatch.setattr(column, name, spy)
    full.dump(path := tmp_path / "column.npy", count, None)
    empty.fill(path, None)
    assert sum(sizes) == 2 * count
    assert max(sizes, default=0) <= 8
    np.testing.assert_array_equal(np.load(path), rows[:count], strict=True)
    np.testing.assert_array_equal(empty.read(tf.range(count)), rows[:count])
