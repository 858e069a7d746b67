"""Refusing a buffer that cannot fit, before it is filled."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil
import tensorflow as tf

# A container's limit, under each version of Linux's control groups.
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
MOST_SLOTS = 2**30


def free_host_bytes() -> int:
    """Returns how much more memory this process can hope to get."""
    free = psutil.virtual_memory().available
    for name in _LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path(name).read_text()) - psutil.Process().memory_info().rss)
    return max(free, 0)


@contextlib.contextmanager
def making_room(capacity: int, device_row_bytes: int, host_row_bytes: int) -> Iterator[None]:
    """Wraps an allocation. The host's is checked first, since its failure would come as a kill."""
    on_gpu = bool(tf.config.list_logical_devices("GPU"))
    row_bytes = host_row_bytes + (0 if on_gpu else device_row_bytes)
    free = free_host_bytes()
    if capacity * row_bytes > free or capacity > MOST_SLOTS:
        most = min(free // max(row_bytes, 1), MOST_SLOTS)
        raise ValueError(
            f"A `replay_capacity` of {capacity:,} needs {capacity * row_bytes / 1e9:,.1f} GB of "
            f"memory, and {free / 1e9:,.1f} GB is free. Lower it to well under {most:,}."
        )
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise ValueError(
            f"A `replay_capacity` of {capacity:,} needs {capacity * device_row_bytes / 1e9:,.1f} "
            'GB on the device, which has less. Lower it, or set `pixel_storage="host"`.'
        ) from error
