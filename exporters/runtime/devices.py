"""Where programs run."""

import tensorflow as tf


def has_gpu() -> bool:
    """Whether programs run on a GPU, where other ways to compute are the fast ones."""
    return bool(tf.config.list_logical_devices("GPU"))
