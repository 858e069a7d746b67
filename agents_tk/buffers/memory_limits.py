"""Refusing a buffer that cannot fit, before it is filled."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from agents_tk.core.host import free_host_bytes
from exporters.runtime.devices import has_gpu

MOST_SLOTS = 2**30


def require_host_memory(capacity: int, row_bytes: int, taken_bytes: int = 0) -> None:
    """Raises unless the rest of a buffer fits. The host's own refusal would come as a kill."""
    free = free_host_bytes() + taken_bytes
    if capacity * row_bytes > free or capacity > MOST_SLOTS:
        most = min(free // max(row_bytes, 1), MOST_SLOTS)
        raise ValueError(
            f"A `replay_capacity` of {capacity:,} needs {capacity * row_bytes / 1e9:,.1f} GB of "
            f"memory, and {free / 1e9:,.1f} GB is free. Lower it to well under {most:,}."
        )


@contextlib.contextmanager
def allocating(capacity: int, device_row_bytes: int, host_row_bytes: int) -> Iterator[None]:
    """Wraps a buffer's allocation."""
    require_host_memory(capacity, host_row_bytes + (0 if has_gpu() else device_row_bytes))
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise ValueError(
            f"A `replay_capacity` of {capacity:,} needs {capacity * device_row_bytes / 1e9:,.1f} "
            'GB on the device, which has less. Lower it, or set `pixel_storage="host"`.'
        ) from error


@contextlib.contextmanager
def allocating_to_regroup(num_envs: int, device_bytes: int) -> Iterator[None]:
    """Wraps the allocation of a second buffer, beside one of `num_envs` envs."""
    refusal = ValueError(
        f"Replay holds the steps of {num_envs} env(s). Regrouping them for another number needs "
        f"{device_bytes / 1e9:,.1f} GB more memory for a moment, and less is free. Go on with "
        f"{num_envs} env(s)."
    )
    if not has_gpu() and device_bytes > free_host_bytes():
        raise refusal
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise refusal from error
