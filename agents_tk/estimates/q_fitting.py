"""Fitted Q evaluation (Le, Voloshin and Yue 2019), as one compiled loop over a few small networks.

Each is also told how many steps are left. So it learns the return as it is, with no discount, and
each target can be held to what that many rewards could add up to.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from agents_tk.core import xla_start
from agents_tk.core.randomness import derive, integers, make_seed, uniform
from agents_tk.core.tensors import map_nest, own_function
from agents_tk.core.types import Seed, Tensor
from exporters.runtime.devices import find_devices

FITS = 5
_UNITS, _BATCH_SIZE, _LEARNING_RATE, _TARGET_RATE = 64, 256, 2e-3, 0.1
_FEWEST_UPDATES, _UPDATES_A_STEP, _MOST_UPDATES = 2000, 100, 30_000


class Problem(NamedTuple):
    """Observations with actions, as `[rows, width]` vectors, and what goes with each row."""

    logged: np.ndarray
    following: np.ndarray  # The row's successor, with the policy's action.
    reward: np.ndarray
    goes_on: np.ndarray
    is_last: np.ndarray  # Whether nothing is known of what would have followed.
    weights: np.ndarray  # `[FITS, rows]`.
    starts: np.ndarray  # The first observation of each episode, with the policy's action.
    start_weights: np.ndarray  # `[FITS, episodes]`.


def fitted_returns(problem: Problem, horizon: int, seed: int) -> np.ndarray:
    """Returns each fit's mean return, over at most this many steps."""
    find_devices()
    xla_start.start()
    unit = float(np.abs(problem.reward).mean()) or 1.0
    problem = problem._replace(reward=problem.reward / unit)
    generator, sizes = np.random.default_rng(seed), [problem.logged.shape[1] + 2, _UNITS, _UNITS]
    # The last kernel is 0, so that all values begin there.
    weights = [
        [
            generator.normal(0, math.sqrt(2 / rows) * (columns > 1), (FITS, rows, columns)),
            np.zeros((FITS, 1, columns)),
        ]
        for rows, columns in zip(sizes, [*sizes[1:], 1], strict=True)
    ]
    updates = min(max(_UPDATES_A_STEP * horizon, _FEWEST_UPDATES), _MOST_UPDATES)
    floats = map_nest(lambda x: tf.constant(x, tf.float32), (problem, weights, horizon, updates))
    program = _program(tuple(tuple(x.shape) for x in problem))
    return unit * program(*floats, tf.constant(make_seed(seed))).numpy().astype(float)


@functools.lru_cache(maxsize=8)
def _program(shapes: Any) -> Any:
    """One for each size of log, so that other policies, and later epochs, compile nothing."""
    return own_function(_fit, jit_compile=True)


def _fit(problem: Problem, start: Any, horizon: Tensor, updates: Tensor, seed: Seed) -> Tensor:
    least, most = (
        tf.minimum(tf.reduce_min(problem.reward), 0),
        tf.maximum(tf.reduce_max(problem.reward), 0),
    )

    def value(weights: Any, pairs: Tensor, left: Tensor) -> Tensor:
        clocks = tf.stack([left / horizon, tf.math.log1p(left) / tf.math.log1p(horizon)], -1)
        hidden = tf.concat([pairs, 2 * clocks - 1], -1)
        for kernel, bias in weights[:-1]:
            hidden = tf.nn.relu(hidden @ kernel + bias)
        return (hidden @ weights[-1][0] + weights[-1][1])[..., 0] * tf.minimum(
            left, 4 * tf.sqrt(horizon)
        )

    def bounded(weights: Any, pairs: Tensor, left: Tensor) -> Tensor:
        return tf.clip_by_value(value(weights, pairs, left), least * left, most * left)

    def update(done: Tensor, weights: Any, target: Any, means: Any, squares: Any) -> Any:
        own = derive(seed, tf.cast(done, tf.int32))
        rows = integers((FITS, _BATCH_SIZE), own, problem.reward.shape[0])
        pairs, following, reward, goes_on, is_last = (tf.gather(x, rows) for x in problem[:5])
        left = tf.where(
            is_last > 0, 1.0, tf.math.ceil(horizon * uniform(rows.shape, derive(own, 0)))
        )
        wanted = reward + goes_on * bounded(target, following, left - 1)
        with tf.GradientTape() as tape:
            tape.watch(weights)
            errors = tf.square(value(weights, pairs, left) - wanted)
            loss = tf.reduce_mean(tf.gather(problem.weights, rows, batch_dims=1) * errors)
        # Adam, with a rate that falls to 0.
        gradients, done = tape.gradient(loss, weights), done + 1
        rate = _LEARNING_RATE * (1 - done / updates) * tf.sqrt(1 - 0.999**done) / (1 - 0.9**done)
        means = map_nest(lambda x, new: 0.9 * x + 0.1 * new, means, gradients)
        squares = map_nest(lambda x, new: 0.999 * x + 0.001 * new**2, squares, gradients)
        weights = map_nest(
            lambda x, m, s: x - rate * m / (tf.sqrt(s) + 1e-8), weights, means, squares
        )
        target = map_nest(lambda x, new: x + _TARGET_RATE * (new - x), target, weights)
        return done, weights, target, means, squares

    zeros = map_nest(tf.zeros_like, start)
    weights = tf.while_loop(
        lambda done, *_: done < updates, update, (0.0, start, start, zeros, zeros)
    )[1]
    returns = bounded(
        weights, tf.stack([problem.starts] * FITS), horizon + 0 * problem.start_weights
    )
    return tf.reduce_sum(problem.start_weights * returns, 1) / tf.reduce_sum(
        problem.start_weights, 1
    )
