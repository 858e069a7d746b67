import numpy as np
import pytest
import tensorflow as tf

from agents_tk.buffers.columns import Frames, HostColumn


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
    stored = {id(frame) for column in (now, following) for row in column._rows for frame in row}
    assert len(stored) == 20 + 4
    np.testing.assert_array_equal(now.read(tf.range(20)), stacks[40:60])
    np.testing.assert_array_equal(following.read(tf.range(20)), stacks[41:61])
