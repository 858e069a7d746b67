"""Trains PPO on Jumanji's Snake with an encoder of its own, and prints the path of the export.

Usage: python benchmarks/snake.py SEED FOLDER. `jax_scores.py` runs it.
"""

import math
import sys

import keras
from keras import ops

import agents_tk as atk

ENV, STEPS = "jumanji/Snake-v1", 4_000_000
REACH = 5


class AroundTheHead(keras.Layer):
    """Centres the board on the snake's head, so that a trap looks the same wherever it is."""

    def call(self, observation):
        body, head, _, fruit, order = ops.unstack(observation["grid"], axis=-1)
        side, place = head.shape[1], place_of(head)
        margins = [(0, 0), (REACH, REACH), (REACH, REACH), (0, 0)]
        # A wall looks like a part of the body that will never move away.
        view = ops.pad(ops.stack([body, order], -1), margins, constant_values=1)
        span = ops.arange(2 * REACH + 1)
        view = ops.take_along_axis(view, (place[:, :1] + span)[:, :, None, None], 1)
        view = ops.take_along_axis(view, (place[:, 1:] + span)[:, None, :, None], 2)
        way = place_of(fruit) - place
        parts = (
            view,
            ops.one_hot(way + side - 1, 2 * side - 1),
            ops.cast(ops.sign(way), "float32"),
            ops.one_hot(place, side),
        )
        return ops.concatenate([ops.reshape(x, (-1, math.prod(x.shape[1:]))) for x in parts], 1)


def place_of(plane):
    """Returns the row and the column of the one cell that is set."""
    return ops.stack([ops.argmax(ops.sum(plane, axis), 1) for axis in (2, 1)], 1)


def main(seed, folder):
    changes = {"encoder": AroundTheHead(), "hidden_units": (128, 128), "gae_lambda": 0.95}
    agent = atk.PPO.from_preset(ENV, steps=STEPS, seed=int(seed), **changes)
    agent.fit(ENV, STEPS, verbose=0)
    print(agent.export(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
