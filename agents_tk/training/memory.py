"""Refusing a rollout that cannot fit, before any env is made for it."""

import math

import tensorflow as tf

from agents_tk.buffers import memory_limits
from agents_tk.collectors.base import Collector
from agents_tk.training.learner import Learner
from exporters.runtime.devices import has_gpu

# Its reward and flags.
_OTHER_BYTES = 8


def require_rollout(learner: Learner, collector: Collector, length: int) -> None:
    """Raises if even a low estimate is too much. The host's own refusal would come as a kill."""
    if has_gpu() and collector.traceable:  # It never leaves the device, which refuses by itself.
        return
    spec, num_envs = learner.spec, collector.num_envs
    leaves = tf.nest.flatten([2 * [spec.observation, spec.action_mask], spec.action])
    row_bytes = _OTHER_BYTES + sum(math.prod(x.shape) * x.dtype.itemsize for x in leaves)
    # Python's rows are stacked into a copy.
    row_bytes *= 1 if collector.traceable else 2
    if not (learner.replays or has_gpu()):
        # The whole rollout passes through the networks at once.
        row_bytes += 4 * max(learner.settings.hidden_units, default=0)
    if (needed := num_envs * length * row_bytes) > (free := memory_limits.free_host_bytes()):
        raise ValueError(
            f"`num_envs` of {num_envs:,} with a `rollout_length` of {length:,} needs at least "
            f"{needed / 1e9:,.1f} GB of memory for a rollout, and {free / 1e9:,.1f} GB is free. "
            f"Lower them, until their product is well under {free // row_bytes:,}."
        )
