"""Storage for one array of each row: on the device, or as shared frames in host memory."""

import collections
import math
from pathlib import Path
from typing import BinaryIO

import numpy as np
import tensorflow as tf

from agents_tk.core.types import Tensor

# What Python itself spends on a frame, and on the two tuples of a row that point to frames.
_BYTES_OF_BOOKKEEPING = 256
BYTES_AT_ONCE = 2**23


class FrameFile:
    """Frames on disk. Those that rows share are written once, and are shared again when read."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[int, int] = {}
        self._frames: dict[int, bytes] = {}

    def put(self, frame: bytes) -> int:
        """Returns the frame's offset."""
        if id(frame) not in self._offsets:
            self._offsets[id(frame)] = self._file.tell()
            self._file.write(frame)
        return self._offsets[id(frame)]

    def get(self, offset: int, size: int) -> bytes:
        """Returns the frame at an offset."""
        if offset not in self._frames:
            self._file.seek(offset)
            self._frames[offset] = self._file.read(size)
        return self._frames[offset]


class DeviceColumn:
    """A variable, so that it can be written and read inside an XLA program."""

    def __init__(self, slots: int, example: Tensor) -> None:
        self._dtype = example.dtype
        self._values = tf.Variable(tf.zeros((slots, *example.shape), _stored(self._dtype)), False)

    @staticmethod
    def bytes_per_row(example: Tensor) -> int:
        """Returns what a column takes for each row like `example`."""
        return math.prod(example.shape) * _stored(example.dtype).size

    def write(self, slots: Tensor, values: Tensor) -> Tensor:
        """Stores `[N]` values, and returns the slots."""
        self._values.scatter_update(tf.IndexedSlices(tf.cast(values, self._values.dtype), slots))
        return slots

    def read(self, slots: Tensor) -> Tensor:
        """Returns the values in `slots`, which may have any shape."""
        return tf.cast(tf.gather(self._values, slots), self._dtype)

    def dump(self, path: Path, count: int, frames: FrameFile) -> None:
        """Writes the first `count` rows as a `.npy` file."""
        header = {
            "descr": np.lib.format.dtype_to_descr(np.dtype(self._dtype.as_numpy_dtype)),
            "fortran_order": False,
            "shape": (count, *self._values.shape[1:]),
        }
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for start, end in self._pieces(count):
                file.write(self.read(tf.range(start, end)).numpy().tobytes())

    def fill(self, path: Path, frames: FrameFile) -> None:
        """Undoes `dump`."""
        rows = np.load(path, mmap_mode="r")
        for start, end in self._pieces(len(rows)):
            self.write(tf.range(start, end), tf.constant(np.array(rows[start:end])))

    def rearranged(self, slots: int, order: np.ndarray) -> "DeviceColumn":
        """Returns a column of `slots` rows, which begins with the rows at `order`."""
        column = DeviceColumn(slots, tf.TensorSpec(self._values.shape[1:], self._dtype))
        for start, end in self._pieces(len(order)):
            column.write(tf.range(start, end), self.read(order[start:end]))
        return column

    def _pieces(self, count: int) -> list[tuple[int, int]]:
        """Replay may take most of the device, which then has no memory for one more column."""
        row_bytes = math.prod(self._values.shape[1:]) * self._values.dtype.size
        size = max(1, BYTES_AT_ONCE // max(row_bytes, 1))
        return [(start, min(start + size, count)) for start in range(0, count, size)]


def _stored(dtype: tf.DType) -> tf.DType:
    """TensorFlow keeps int32 variables on the host."""
    return tf.int64 if dtype == tf.int32 else dtype


class Frames:
    """Cuts images into frames, and finds each frame that the latest writes also held.

    Frames are matched by content, so nothing is assumed of how an env stacks or pads them. One is
    freed when the last row that points to it is overwritten.

    Args:
        example: One image.
        axis: The axis that may stack frames, or None.
        writes: How many of the latest writes to look in.
    """

    def __init__(self, example: Tensor, axis: int | None, writes: int = 1) -> None:
        self.shape, self.dtype, self._axis = tuple(example.shape), example.dtype, axis
        self._count = 1 if axis is None else self.shape[axis]
        self.frame_bytes = math.prod(self.shape) * self.dtype.size // self._count
        self._recent: collections.deque[dict[bytes, bytes]] = collections.deque(maxlen=writes)
        self._bytes_taken = 0

    def bytes_per_row(self, rows: int = 0) -> int:
        """Returns what a step adds: one frame, or more if the `rows` so far have taken more."""
        return max(self.frame_bytes, self._bytes_taken // max(rows, 1)) + _BYTES_OF_BOOKKEEPING

    def cut(self, images: np.ndarray) -> list[tuple[bytes, ...]]:
        """Returns the frames of each of a batch of images."""
        stacks = images[:, None] if self._axis is None else np.moveaxis(images, self._axis + 1, 1)
        earlier = {frame: frame for write in self._recent for frame in write}
        latest: dict[bytes, bytes] = {}
        self._recent.append(latest)

        def shared(frame: bytes) -> bytes:
            return latest.setdefault(known := earlier.get(frame, frame), known)

        rows = [tuple(shared(frame.tobytes()) for frame in stack) for stack in stacks]
        self._bytes_taken += sum(map(len, latest.keys() - earlier.keys()))
        return rows

    def join(self, rows: list[tuple[bytes, ...]]) -> np.ndarray:
        """Undoes `cut`."""
        flat = np.frombuffer(b"".join(f for row in rows for f in row), self.dtype.as_numpy_dtype)
        if not self._axis:
            return flat.reshape(-1, *self.shape)
        stacks = flat.reshape(-1, self._count, *self.shape[:-1])
        return np.stack([stacks[:, index] for index in range(self._count)], axis=-1)


class HostColumn:
    """Images whose frames are shared among the columns of one `Frames`. XLA cannot compile it.

    A row has one image, or several along `axes`.
    """

    def __init__(self, slots: int, frames: Frames, axes: tuple[int, ...] = ()) -> None:
        self._frames, self._axes = frames, axes
        self._rows: list[tuple[bytes, ...]] = [()] * slots

    def write(self, slots: Tensor, values: Tensor) -> Tensor:
        """Stores `[N]` images, and returns the slots once it has."""
        return tf.numpy_function(self._write, [slots, values], slots.dtype)

    def read(self, slots: Tensor) -> Tensor:
        """Returns the images in `slots`, which may have any shape, and must have been written."""
        images = tf.numpy_function(self._read, [slots], self._frames.dtype)
        return tf.reshape(images, (*slots.shape, *self._axes, *self._frames.shape))

    def dump(self, path: Path, count: int, frames: FrameFile) -> None:
        """Writes the frames of the first `count` rows, and as a `.npy` file where they are."""
        offsets = [list(map(frames.put, row)) for row in self._rows[:count]]
        np.save(path, np.array(offsets, np.int64))

    def fill(self, path: Path, frames: FrameFile) -> None:
        """Undoes `dump`."""
        rows, size = np.load(path), self._frames.frame_bytes
        self._rows[: len(rows)] = [tuple(frames.get(x, size) for x in row) for row in rows.tolist()]

    def rearranged(self, slots: int, order: np.ndarray) -> "HostColumn":
        """Returns a column of `slots` rows, which begins with the rows at `order`."""
        column = HostColumn(slots, self._frames, self._axes)
        column._rows[: len(order)] = [self._rows[slot] for slot in order.tolist()]
        return column

    def _write(self, slots: np.ndarray, images: np.ndarray) -> np.ndarray:
        cut, count = (
            self._frames.cut(images.reshape(-1, *self._frames.shape)),
            math.prod(self._axes),
        )
        for index, slot in enumerate(slots.tolist()):
            self._rows[slot] = sum(cut[index * count : (index + 1) * count], ())
        return slots

    def _read(self, slots: np.ndarray) -> np.ndarray:
        return self._frames.join([self._rows[slot] for slot in slots.ravel().tolist()])
