"""Loops, selection and reshaping that work alike in eager, graph and XLA modes."""

import copy
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.core.types import Nest, Tensor
from exporters.runtime.internals import in_xla, unfolded_constant

FEW = 8

map_nest = tf.nest.map_structure


def own_function(function: Callable[..., Any], jit_compile: bool | None = None) -> Any:
    """Returns a `tf.function` whose traces are counted apart from those of the same code.

    TensorFlow would add up one trace for each agent or env, and warn of retracing at the fifth.
    """
    return tf.function(functools.partial(function), jit_compile=jit_compile, autograph=False)


def count_to(limit: Tensor | int) -> Tensor:
    """Returns `tf.range(limit)`, in a form that does not put every number into an XLA program."""
    if not in_xla() or tf.is_tensor(limit):
        return tf.range(limit)
    return tf.reshape(tf.range(unfolded_constant(limit)), (limit,))


def scan(
    step: Callable[[Nest, Nest], tuple[Nest, Nest]],
    carry: Nest,
    inputs: Nest,
    differentiable: bool = True,
) -> tuple[Nest, Nest]:
    """Runs `carry, output = step(carry, input)` along axis 0, and stacks the outputs."""
    length = tf.nest.flatten(inputs)[0].shape[0]

    def row(index: Tensor) -> Nest:
        return map_nest(lambda x: tf.gather(x, index), inputs)

    if tf.executing_eagerly():
        outputs = [None] * length
        for index in range(length):
            carry, outputs[index] = step(carry, row(index))
        return carry, map_nest(lambda *rows: tf.stack(rows), *outputs)

    # This trace finds the outputs' shapes. If the loop calls it, that saves a second one, but XLA
    # cannot compile the gradient, in which the function's constants would no longer be constant.
    traced = tf.function(step, autograph=False).get_concrete_function(carry, row(0))

    def body(index: Tensor, carry: Nest, arrays: Nest) -> tuple[Tensor, Nest, Nest]:
        carry, output = (step if differentiable else traced)(carry, row(index))
        return index + 1, carry, map_nest(lambda array, x: array.write(index, x), arrays, output)

    arrays = map_nest(
        lambda x: tf.TensorArray(x.dtype, length, element_shape=x.shape),
        traced.structured_outputs[1],
    )
    _, carry, arrays = tf.while_loop(
        lambda index, *_: index < length,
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
    """Reshapes `[T, B, ...]` tensors to `[T * B, ...]`, so that each step of a rollout is a row.

    Step t of env b becomes row `t * B + b`. `split_axes` does the reverse.

    Args:
        nest: A tensor, or any dicts and tuples of tensors.

    Returns:
        The reshaped tensors, in the same structure.

    Example:
        >>> rewards = tf.constant([[1, 2, 3], [4, 5, 6]])  # 2 steps in 3 envs
        >>> atk.maths.merge_axes(rewards).numpy().tolist()
        [1, 2, 3, 4, 5, 6]
    """
    return map_nest(lambda x: tf.reshape(x, (-1, *x.shape[2:])), nest)


def split_axes(nest: Nest, length: int) -> Nest:
    """Reshapes `[T * B, ...]` tensors to `[T, B, ...]`, which undoes `merge_axes`.

    Args:
        nest: A tensor, or any dicts and tuples of tensors.
        length: T, the number of steps in each env.

    Returns:
        The reshaped tensors, in the same structure.

    Example:
        >>> atk.maths.split_axes(tf.constant([1, 2, 3, 4, 5, 6]), length=2).numpy().tolist()
        [[1, 2, 3], [4, 5, 6]]
    """
    return map_nest(lambda x: tf.reshape(x, (length, -1, *x.shape[1:])), nest)


def flatten_rows(tensor: Tensor) -> Tensor:
    """Reshapes `[B, ...]` to `[B, N]`."""
    return tf.reshape(tensor, (-1, int(np.prod(tensor.shape[1:]))))


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """Is `tf.gather`. XLA copies a flat row far quicker than one whose last axis is short."""
    if len(tensor.shape) <= 2:
        return tf.gather(tensor, rows)
    return tf.reshape(tf.gather(flatten_rows(tensor), rows), (*rows.shape, *tensor.shape[1:]))


def sum_last(values: Tensor) -> Tensor:
    """Sums over the last axis. XLA is far quicker at adding a few columns than at reducing them."""
    if values.shape[-1] > FEW:
        return tf.reduce_sum(values, -1)
    return tf.add_n(tf.unstack(values, axis=-1))


def max_last(values: Tensor) -> Tensor:
    """Finds the largest over the last axis, as `sum_last` sums."""
    if values.shape[-1] > FEW:
        return tf.reduce_max(values, -1)
    return functools.reduce(tf.maximum, tf.unstack(values, axis=-1))


def ancestors(tensors: Iterable[Tensor], barriers: Collection[str] = ()) -> set[tf.Operation]:
    """Returns the ops that the tensors depend on, without looking behind some types of op."""
    found, pending = set(), [tensor.op for tensor in tensors]
    while pending:
        if (operation := pending.pop()) not in found and operation.type not in barriers:
            found.add(operation)
            pending += [tensor.op for tensor in operation.inputs]
    return found


def schedule_value(schedule: Any, step: Tensor) -> Tensor:
    """Calls a schedule. Keras's compute in the dtype of their values, so those become floats."""
    for name in ("initial_learning_rate", "values"):
        value = getattr(schedule, name, None)
        if any(type(x) is int for x in tf.nest.flatten(value)):
            setattr(schedule := copy.copy(schedule), name, map_nest(float, value))
    return tf.cast(schedule(step), tf.float32)


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Computes `sum(values * weights) / sum(weights)`.

    Args:
        values: Floats of any shape.
        weights: Floats of the same shape, such as `batch.weight`.

    Returns:
        A scalar. It is 0 if all the weights are 0.

    Example:
        >>> values, weights = tf.constant([2.0, 6.0, 99.0]), tf.constant([3.0, 1.0, 0.0])
        >>> float(atk.maths.weighted_mean(values, weights))
        3.0
    """
    return tf.math.divide_no_nan(tf.reduce_sum(values * weights), tf.reduce_sum(weights))
