"""Following the figures of episodes inside a compiled program."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.core.tensors import map_nest
from agents_tk.core.types import Nest, Tensor
from agents_tk.envs import figures
from agents_tk.envs.figures import SUCCESS_KEY, InfoKeys
from agents_tk.envs.tensor_env import TensorEnv, look_at_start, per_row

_FROM_INFO = "A compiled env reports them from its method `step_info(state)`."


def has_figures(env: TensorEnv, keys: InfoKeys) -> bool:
    """Whether there is anything to follow. Raises if one of the keys is missing, or no number."""

    def has_success(start: Any) -> bool:
        read(info := env.step_info(map_nest(tf.convert_to_tensor, start[0])), keys, 2)
        return SUCCESS_KEY in info

    return look_at_start(env, 2, has_success) or bool(keys.keys)


def read(info: Any, keys: InfoKeys, num_envs: int) -> Tensor:
    """Returns a step's `[B, columns]` values."""
    if not isinstance(info, Mapping):
        raise ValueError(f"A TensorEnv's `step_info` must return a dict. Received: {info!r:.80}")
    columns = []
    for key in keys.keys:
        if (value := figures.look_up(info, key)) is None:
            raise figures.missing(key, figures.paths_in(info), _FROM_INFO)
        columns.append(_column(key, value, num_envs))
    columns.append(_column(SUCCESS_KEY, info.get(SUCCESS_KEY, np.nan), num_envs))
    return tf.stack(columns, axis=1)


def start(keys: InfoKeys, num_envs: int) -> Nest:
    """Returns each env's running values and counts, at the start of an episode."""
    return (tf.zeros((num_envs, len(keys.names))),) * 2


def follow(keys: InfoKeys, running: Nest, values: Tensor, ended: Tensor) -> tuple[Nest, Tensor]:
    """Takes in a step. Also returns the figures of episodes that it ends, and NaN in other rows."""
    (value, count), is_given = running, ~tf.math.is_nan(values)
    joined = tf.where(keys.reductions == "max", tf.maximum(value, values), value + values)
    joined = tf.where((keys.reductions == "last") | (count <= 0), values, joined)
    value, count = tf.where(is_given, joined, value), count + tf.cast(is_given, tf.float32)
    ended = ended[:, None]
    done = tf.where(ended, keys.finish(tf, value, count), np.nan)
    return (tf.where(ended, 0.0, value), tf.where(ended, 0.0, count)), done


def sums_and_counts(rows: Tensor) -> Tensor:
    """Adds up figures, of which a NaN is none."""
    is_given = ~tf.math.is_nan(rows)
    return tf.reduce_sum([tf.where(is_given, rows, 0.0), tf.cast(is_given, tf.float32)], 1)


def _column(key: str, value: Any, num_envs: int) -> Tensor:
    is_text = isinstance(value, str | Mapping) or getattr(value, "dtype", None) == tf.string
    if is_text or (column := per_row(value, tf.float32)).shape not in ((), (num_envs,)):
        raise ValueError(figures.not_a_number(key, value))
    return tf.broadcast_to(column, (num_envs,))
