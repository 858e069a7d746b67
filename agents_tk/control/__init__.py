"""Watching and steering a run. Only `session` and `commands` import TensorFlow."""
