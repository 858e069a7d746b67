"""Policies written by hand, with no Keras in them."""

import tensorflow as tf

from exporters import ArraySpec, PolicySpec


class Multiplier:
    """Scales its observation, after passing it through `change`."""

    spec = PolicySpec(observation=ArraySpec((2,)), action=ArraySpec((2,)))

    def __init__(self, factor=2.0, change=tf.identity):
        self.factor, self.change = tf.Variable(factor), change

    def serve(self, observation, state, action_mask, seed):
        action = self.factor * self.change(observation)
        noise = 0.0 if seed is None else tf.random.stateless_normal(tf.shape(action), seed)
        return action + noise, ()


class Adder:
    """Sums its observations over an episode, and takes the legal action nearest to the sum."""

    spec = PolicySpec(
        observation={"step": ArraySpec((), "int32"), "weight": ArraySpec(())},
        action=ArraySpec((), "int64", 0, 2),
        action_mask=ArraySpec((3,), "bool"),
        state={"sum": ArraySpec((1,))},
    )

    def __init__(self, scale=1.0):
        self.scale = tf.Variable(scale)

    def serve(self, observation, state, action_mask, seed):
        step = tf.cast(observation["step"], tf.float32) * observation["weight"]
        total = state["sum"] + self.scale * step[:, None]
        distances = tf.where(action_mask, tf.abs(total - [0.0, 1.0, 2.0]), 1e9)
        return tf.argmin(distances, 1), {"sum": total}


class Accumulator:
    """Adds its factor times each observation to a sum, which is its action."""

    spec = PolicySpec(ArraySpec(()), ArraySpec(()), state={"sum": ArraySpec(())})

    def __init__(self, factor=1.0):
        self.factor = tf.Variable(factor)

    def serve(self, observation, state, action_mask, seed):
        total = state["sum"] + self.factor * observation
        return total, {"sum": total}, {"log_probability": tf.zeros_like(total) - 0.5}
