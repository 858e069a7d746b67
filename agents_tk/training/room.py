"""Refusing a rollout that cannot fit, before any env is made for it."""

import math
from typing import Any

import tensorflow as tf

from agents_tk.buffers import memory_limits
from agents_tk.envs.source import EnvSource
from exporters.runtime.devices import has_gpu

# Its reward and flags.
_OTHER_BYTES = 8


def require_rollout(agent: Any, source: EnvSource, num_envs: int, length: int) -> None:
    """Raises if even a low estimate is too much. The host's own refusal would come as a kill."""
    if has_gpu() and source.is_compiled:  # It never leaves the device, which refuses by itself.
        return
    spec = agent.spec
    leaves = tf.nest.flatten([2 * [spec.observation, spec.action_mask], spec.action])
    row_bytes = _OTHER_BYTES + sum(math.prod(x.shape) * x.dtype.itemsize for x in leaves)
    # Python's rows are stacked into a copy.
    row_bytes *= 1 if source.is_compiled else 2
    if agent.replay_buffer() is None and not has_gpu():
        # The whole rollout passes through the networks at once.
        row_bytes += 4 * max(agent.settings.hidden_units, default=0)
    if (needed := num_envs * length * row_bytes) > (free := memory_limits.free_host_bytes()):
        raise ValueError(
            f"`num_envs` of {num_envs:,} with a `rollout_length` of {length:,} needs at least "
            f"{needed / 1e9:,.1f} GB of memory for a rollout, and {free / 1e9:,.1f} GB is free. "
            f"Lower them, until their product is well under {free // row_bytes:,}."
        )
