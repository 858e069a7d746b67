"""A test of the rules that a compiled env must keep."""

import warnings

import numpy as np
import tensorflow as tf

from agents_tk.core.randomness import make_seed
from agents_tk.core.rules import COUNT
from agents_tk.core.tensors import map_nest
from agents_tk.core.types import Nest
from agents_tk.envs.batches.auto_reset import AutoReset, read_spec
from agents_tk.envs.batches.tensor_batch import TensorBatch
from agents_tk.envs.tensor_env import TensorEnv
from agents_tk.envs.trial import BATCH_SIZE, random_action, try_out

_ROW_TRIAL_STEPS = 30


def check_env(env: TensorEnv, steps: int = 200) -> None:
    """Plays a compiled env with random legal actions, and raises a ValueError at its first fault.

    It checks shapes, dtypes, bounds, finite values and masks, that `reset` and `step` depend only
    on their arguments, that no row depends on another, and that XLA compiles them.
    """
    if not isinstance(env, TensorEnv):
        raise TypeError(
            "`check_env` takes a TensorEnv. For a Gymnasium env, use "
            f"`gymnasium.utils.env_checker.check_env`. Received: {env!r}"
        )
    steps = COUNT.check("steps", steps)
    batch = AutoReset(env, read_spec(env), BATCH_SIZE)
    generator = np.random.default_rng(0)
    _check_purity(batch, generator)
    try_out(env, min(steps, _ROW_TRIAL_STEPS))
    compiled = TensorBatch(batch, jit_compile=True)
    compiled.bounds_check_period = 1
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*outside its space")
            step = compiled.reset(0)
            for _ in range(steps):
                step = compiled.step(random_action(batch.spec, step, generator)).following_step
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
        action = map_nest(tf.constant, random_action(batch.spec, step, generator))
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
