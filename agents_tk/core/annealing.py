"""How far the present call of `fit` has come, for what falls over its length."""

import numpy as np
import tensorflow as tf

from agents_tk.core.types import Tensor


class FitSpan:
    """In variables, so that calls of any length share a program. They are no Keras weights."""

    def __init__(self, env_steps: tf.Variable) -> None:
        self._env_steps = env_steps
        self._start, self._steps = (tf.Variable(np.int64(0), False) for _ in range(2))

    def set(self, start: int = 0, steps: int = 0) -> None:
        """Takes the agent's env steps as the call began, and those asked for. 0 is no call."""
        self._start.assign(start)
        self._steps.assign(steps)

    def share_left(self) -> Tensor:
        """Falls from 1 to 0, and is 1 outside a call."""
        done, steps = (tf.cast(x, tf.float32) for x in (self._env_steps - self._start, self._steps))
        return 1 - tf.clip_by_value(tf.math.divide_no_nan(done, steps), 0.0, 1.0)
