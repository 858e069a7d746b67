"""A few steps of a user's compiled env, for the faults that the training program cannot see."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.core.randomness import make_seed
from agents_tk.core.specs import EnvSpec, choice_counts
from agents_tk.core.tensors import ancestors, map_nest
from agents_tk.core.types import Nest, Seed, TimeStep
from agents_tk.envs.batches.auto_reset import AutoReset, read_spec
from agents_tk.envs.batches.resolution import REWARD, Resolution
from agents_tk.envs.tensor_env import TensorEnv, inner_envs
from exporters.formats.arrays import split_mask
from exporters.formats.specs import leaves_like, named_leaves, pack

# Unlike any likely feature count, so that a mixed-up axis does not pass by luck.
BATCH_SIZE = 13
_PARTS = "state", "observation", "reward", "terminated", "truncated"
_AXIS = "Each row is an env of its own, so look for a sum, norm or other reduction without `axis=`."

_UNSEEDED_OPS = "Random", "Multinomial", "TruncatedNormal", "Rng", "PyFunc", "EagerPy"


def try_out(env: TensorEnv, steps: int = 3) -> None:
    """Raises if the env mixes its rows, misplaces its results, or gives what float32 loses."""
    for layer, is_outermost in _users_envs(env, True):
        problem = None
        # Any other error is for training to report, with its own batch size and step.
        with contextlib.suppress(Exception):
            problem = _find_problem(layer, steps, is_outermost)
        if problem:
            raise ValueError(f"In {type(layer).__name__}, {problem}")


def random_action(spec: EnvSpec, step: TimeStep, generator: np.random.Generator) -> Nest:
    """Returns a legal action for each row of a step."""
    leaves: list[Any] = []
    offset, rows = 0, len(step.first)
    for _, leaf in named_leaves(spec.action, "action"):
        shape = (rows, *leaf.shape)
        choices = []
        for count in choice_counts(leaf):
            scores = 1 + generator.random((rows, count))
            if spec.action_mask:
                scores *= np.asarray(step.action_mask)[:, offset : offset + count]
            choices.append(scores.argmax(axis=1))
            offset += count
        if choices:
            value = np.stack(choices, axis=1).reshape(shape) + leaf.minimum.astype(np.int64)
        else:
            low = np.maximum(leaf.minimum, np.minimum(leaf.maximum, 0) - 1e3)
            value = generator.uniform(
                low, np.minimum(leaf.maximum, np.maximum(low, 0) + 1e3), shape
            )
        leaves.append(value.astype(leaf.dtype))
    return pack(spec.action, leaves)


def _users_envs(env: TensorEnv, is_outermost: bool) -> Iterator[tuple[TensorEnv, bool]]:
    """Each is tried alone, since a wrapper would spread one value over the rows and so hide it."""
    is_users = not type(env).__module__.startswith("agents_tk.")
    for inner in inner_envs(env):
        yield from _users_envs(inner, is_outermost and not is_users)
    if is_users:
        yield env, is_outermost


def _find_problem(env: TensorEnv, steps: int, is_outermost: bool) -> str | None:
    batch, resolution = AutoReset(env, read_spec(env), BATCH_SIZE), Resolution(BATCH_SIZE)
    generator = np.random.default_rng(0)
    state, step = batch.reset(tf.constant(make_seed(0)))
    for count in itertools.count():
        if count >= steps and not (resolution.has_doubts() and count < 4 * resolution.window):
            break
        action = map_nest(tf.constant, random_action(batch.spec, step, generator))
        given = state, action, tf.constant(make_seed(1, count))
        result = env.step(*given)
        if count < steps and (problem := _misplaced(result) or _mixed(env, given, result)):
            return problem
        if not count and (problem := _reduced(env, given, result)):
            return problem
        state, outcome = batch.step(*given)
        step = outcome.following_step
        if is_outermost and (problem := _blurred(resolution, batch.spec, result)):
            return problem
    return None


def _misplaced(result: Any) -> str | None:
    for name, flags in zip(_PARTS[3:], map(np.asarray, result[3:]), strict=True):
        if (wrong := flags[(flags != 0) & (flags != 1)]).size:
            return (
                f"`{name}` must be true or false. Received: {wrong[0]}. `step` returns "
                f"({', '.join(_PARTS)}), in that order."
            )
    return None


def _mixed(env: TensorEnv, given: tuple[Nest, Nest, Seed], result: Any) -> str | None:
    """Gives half of the rows the state and the action of others, which the rest must not notice."""
    rows = np.arange(BATCH_SIZE)
    for kept in (rows % 2 == 0, rows % 2 == 1):
        order = np.where(kept, rows, kept.argmax())
        state, action = map_nest(lambda x, order=order: tf.gather(x, order), given[:2])
        name = _first_difference(result, env.step(state, action, given[2]), kept)
        if name and not _draws_without_seed(env, given):
            return f"one row's `{name}` depends on the other rows of the batch. {_AXIS}"
    return None


def _draws_without_seed(env: TensorEnv, given: tuple[Nest, Nest, Seed]) -> bool:
    """Such an env differs from call to call anyway. So may one that calls Python."""
    graph = tf.function(lambda: env.step(*given), autograph=False).get_concrete_function().graph
    written = graph.as_graph_def()
    nodes = [*written.node, *(node for x in written.library.function for node in x.node_def)]
    return any(x.op.startswith(_UNSEEDED_OPS) for x in nodes)


def _first_difference(one: Any, other: Any, rows: np.ndarray) -> str | None:
    for name, *parts in zip(_PARTS, one, other, strict=True):
        for pair in zip(*map(tf.nest.flatten, parts), strict=True):
            left, right = (np.asarray(x, float) for x in pair)
            left, right = (x[rows] if x.ndim else x for x in (left, right))
            if not np.allclose(left, right, equal_nan=True):
                return name
    return None


def _reduced(env: TensorEnv, given: tuple[Nest, Nest, Seed], result: Any) -> str | None:
    """One flag for all rows may hardly ever change, so the graph is asked what it comes from."""
    single = [i for i in (2, 3, 4) if tf.is_tensor(result[i]) and result[i].shape.rank == 0]
    found: list[str] = []

    def trace(state: Nest, action: Nest) -> None:
        traced, inputs = env.step(state, action, given[2]), tf.nest.flatten((state, action))
        found.extend(_PARTS[i] for i in single if _comes_from(traced[i], inputs))

    if single:
        tf.function(trace, autograph=False).get_concrete_function(*given[:2])
    return f"`{found[0]}` is one value for the whole batch. {_AXIS}" if found else None


def _comes_from(tensor: Any, inputs: list[tf.Tensor]) -> bool:
    found = ancestors([tensor] if tf.is_symbolic_tensor(tensor) else [], ("Shape", "Size"))
    return any(x.op in found for x in inputs)


def _blurred(resolution: Resolution, spec: EnvSpec, result: Any) -> str | None:
    values = leaves_like(spec.observation, split_mask(result[1])[0], "", spare_keys=True)
    for (name, leaf), x in zip(named_leaves(spec.observation, "observation"), values, strict=True):
        resolution.add(name, np.reshape(x, (BATCH_SIZE, *leaf.shape)))
    resolution.add(REWARD, np.resize(result[2], BATCH_SIZE))
    try:
        resolution.advance()
    except ValueError as error:
        return str(error)
    return None
