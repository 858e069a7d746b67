"""Loops, selection and seeds that work alike in eager, graph and XLA modes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.types import Nest, Seed, Tensor

map_nest = tf.nest.map_structure


def packer(structure: Nest) -> Callable[[Iterable[Any]], Nest]:
    """Returns `tf.nest.pack_sequence_as` for one structure, at a twentieth of its cost a call."""
    if isinstance(structure, Mapping):
        parts = {key: packer(structure[key]) for key in sorted(structure)}
        return lambda leaves: dict(zip(parts, _pack_each(parts.values(), leaves), strict=True))
    if isinstance(structure, tuple | list):
        children, make = list(map(packer, structure)), getattr(structure, "_make", type(structure))
        return lambda leaves: make(_pack_each(children, leaves))
    return lambda leaves: next(iter(leaves))


def _pack_each(packers: Iterable[Callable[[Any], Nest]], leaves: Iterable[Any]) -> list[Nest]:
    remaining = iter(leaves)
    return [pack(remaining) for pack in packers]


def scan(
    step: Callable[[Nest, Nest], tuple[Nest, Nest]],
    carry: Nest,
    inputs: Nest,
    reverse: bool = False,
) -> tuple[Nest, Nest]:
    """Runs `carry, output = step(carry, input)` along axis 0, and stacks the outputs."""
    length = tf.nest.flatten(inputs)[0].shape[0]

    def row(index: Tensor) -> Nest:
        return map_nest(lambda x: tf.gather(x, index), inputs)

    if tf.executing_eagerly():
        outputs = [None] * length
        for index in reversed(range(length)) if reverse else range(length):
            carry, outputs[index] = step(carry, row(index))
        return carry, map_nest(lambda *rows: tf.stack(rows), *outputs)

    # This trace only finds the outputs' shapes. Were the loop to call it, XLA could not compile
    # the gradient, in which the function's constants would no longer be constant.
    traced = tf.function(step, autograph=False).get_concrete_function(carry, row(0))

    def body(count: Tensor, carry: Nest, arrays: Nest) -> tuple[Tensor, Nest, Nest]:
        index = length - 1 - count if reverse else count
        carry, output = step(carry, row(index))
        return count + 1, carry, map_nest(lambda array, x: array.write(index, x), arrays, output)

    arrays = map_nest(
        lambda x: tf.TensorArray(x.dtype, length, element_shape=x.shape),
        traced.structured_outputs[1],
    )
    _, carry, arrays = tf.while_loop(
        lambda count, *_: count < length,
        body,
        (tf.constant(0), carry, arrays),
        maximum_iterations=length,
    )
    return carry, map_nest(lambda array: array.stack(), arrays)


def repeat_while(
    condition: Callable[[Nest], Tensor], body: Callable[[Nest], Nest], value: Nest
) -> Nest:
    """A loop. Outside a trace it is plain Python, and `value` may hold anything."""
    if not tf.executing_eagerly():
        return tf.while_loop(condition, lambda value: [body(value)], [value])[0]
    while condition(value):
        value = body(value)
    return value


def run_if(condition: Tensor | bool, function: Callable[[], Nest], otherwise: Nest = ()) -> Nest:
    """Returns `function()` if `condition` holds, and `otherwise` if not. None counts as `()`.

    This is a loop of at most one pass: XLA updates variables in place in a loop, but may copy
    them in and out of a conditional.
    """

    def result() -> Nest:
        value = function()
        return () if value is None else value

    if isinstance(condition, bool):
        return result() if condition else otherwise
    return tf.while_loop(
        lambda pending, _: pending,
        lambda *_: (tf.constant(False), result()),
        (condition, otherwise),
    )[1]


def select(condition: Tensor, chosen: Nest, otherwise: Nest) -> Nest:
    """Picks whole rows from two nests, by a condition over their leading axes."""

    def pick(left: Tensor, right: Tensor) -> Tensor:
        spare_axes = len(left.shape) - len(condition.shape)
        return tf.where(condition[(..., *[None] * spare_axes)], left, right)

    return map_nest(pick, chosen, otherwise)


def merge_axes(nest: Nest) -> Nest:
    """Reshapes `[T, B, ...]` to `[T * B, ...]`."""
    return map_nest(lambda x: tf.reshape(x, (-1, *x.shape[2:])), nest)


def split_axes(nest: Nest, length: int) -> Nest:
    """Reshapes `[T * B, ...]` to `[T, B, ...]`."""
    return map_nest(lambda x: tf.reshape(x, (length, -1, *x.shape[1:])), nest)


def flatten_rows(tensor: Tensor) -> Tensor:
    """Reshapes `[B, ...]` to `[B, N]`."""
    return tf.reshape(tensor, (-1, int(np.prod(tensor.shape[1:]))))


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Averages `values`, and gives 0 if no weight is set."""
    return tf.math.divide_no_nan(tf.reduce_sum(values * weights), tf.reduce_sum(weights))


def make_seed(*numbers: int) -> np.ndarray:
    """Hashes Python integers into a seed."""
    return np.random.SeedSequence(numbers).generate_state(2).view(np.int32)


def derive(seed: Seed, index: Tensor) -> Seed:
    """Returns a new seed for each `index`.

    A few integer operations stand in for `tf.random.split`, which runs a whole generator and is
    slow to compile. The random op that takes the seed scrambles it thoroughly anyway.
    """
    mixed = tf.bitcast(tf.convert_to_tensor(seed, tf.int32), tf.uint32)
    mixed += (tf.cast(index, tf.uint32) + 1) * np.array([0x9E3779B9, 0x7F4A7C15], np.uint32)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        mixed = tf.bitwise.bitwise_xor(mixed, tf.bitwise.right_shift(mixed, np.uint32(15)))
        mixed *= np.uint32(multiplier)
    return tf.bitcast(mixed, tf.int32)


def permutations(count: int, size: int, seed: Seed) -> Tensor:
    """Returns `int32[count, size]`, with a random order of `range(size)` in each row."""
    # Sorting keys that carry their index is twice as fast in XLA as `argsort`.
    keys = tf.random.stateless_uniform((count, size), seed, 0, 2**31, tf.int64)
    return tf.cast(tf.sort(keys * size + tf.range(size, dtype=tf.int64)) % size, tf.int32)
