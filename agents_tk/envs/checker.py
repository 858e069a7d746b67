"""A test of the rules that a compiled env must keep."""

import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.envs.auto_reset import AutoReset, read_spec
from agents_tk.envs.tensor_batch import TensorBatch
from agents_tk.envs.tensor_env import TensorEnv
from agents_tk.randomness import make_seed
from agents_tk.rules import COUNT
from agents_tk.specs import EnvSpec, choice_counts
from agents_tk.tensors import map_nest
from agents_tk.types import Nest, TimeStep
from exporters.specs import named_leaves, pack

# Unlike any likely feature count, so that a mixed-up axis does not pass by luck.
_BATCH_SIZE = 13


def check_env(env: TensorEnv, steps: int = 200) -> None:
    """Plays a compiled env with random legal actions, and raises a ValueError at its first fault.

    It checks shapes, dtypes, bounds, finite values and masks, that `reset` and `step` depend only
    on their arguments, and that XLA compiles them.
    """
    if not isinstance(env, TensorEnv):
        raise TypeError(
            "`check_env` takes a TensorEnv. For a Gymnasium env, use "
            f"`gymnasium.utils.env_checker.check_env`. Received: {env!r}"
        )
    steps = COUNT.check("steps", steps)
    batch = AutoReset(env, read_spec(env), _BATCH_SIZE)
    generator = np.random.default_rng(0)
    _check_purity(batch, generator)
    compiled = TensorBatch(batch, jit_compile=True)
    compiled.bounds_check_period = 1
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*outside its space")
            step = compiled.reset(0)
            for _ in range(steps):
                step = compiled.step(_random_action(batch.spec, step, generator)).following_step
    except UserWarning as warning:
        message = str(warning).removesuffix(" It is used as it is.")
        raise ValueError(f"{message} Widen the space, or clip the value.") from None
    except (tf.errors.OpError, TypeError, AttributeError, NotImplementedError) as error:
        raise ValueError(
            "The env runs eagerly but does not compile. Use only TensorFlow ops with fixed "
            f"shapes, and `tf.where` in place of `if`. The cause: {error}"
        ) from error


def _check_purity(batch: AutoReset, generator: np.random.Generator) -> None:
    seed = tf.constant(make_seed(0))
    state, step = batch.reset(seed)
    _require_equal("reset", (state, step), batch.reset(seed))
    for _ in range(3):
        action = map_nest(tf.constant, _random_action(batch.spec, step, generator))
        result = batch.step(state, action, seed)
        _require_equal("step", result, batch.step(state, action, seed))
        state, step = result[0], result[1].following_step


def _require_equal(method: str, first: Nest, second: Nest) -> None:
    pairs = zip(tf.nest.flatten(first), tf.nest.flatten(second), strict=True)
    if not all(np.array_equal(left, right, equal_nan=True) for left, right in pairs):
        raise ValueError(
            f"The env's `{method}` gave two results for the same arguments. Keep all that changes "
            "in the state, and draw with `tf.random.stateless_*` from the seed."
        )


def _random_action(spec: EnvSpec, step: TimeStep, generator: np.random.Generator) -> Nest:
    leaves: list[Any] = []
    offset = 0
    for _, leaf in named_leaves(spec.action, "action"):
        shape = (_BATCH_SIZE, *leaf.shape)
        choices = []
        for count in choice_counts(leaf):
            scores = 1 + generator.random((_BATCH_SIZE, count))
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
