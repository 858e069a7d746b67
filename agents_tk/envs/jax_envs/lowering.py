"""Turning a JAX env into StableHLO that TensorFlow's XLA takes, or saying why it cannot be."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import tensorflow as tf
from jax.interpreters import partial_eval

from agents_tk.core.types import Nest
from agents_tk.envs.jax_envs.bridge import JaxEnv, JaxGame, LoweredFunction
from agents_tk.envs.jax_envs.products import equations, with_products_written_out
from agents_tk.envs.jax_envs.rules import KEY, FlatEnv

# For a platform that it has no rules for, JAX writes plain StableHLO. For a CPU or a GPU it would
# call its own LAPACK or CUDA kernels, which TensorFlow lacks.
_PLATFORM = "portable"
_CALLBACKS = re.compile(r".*callback|debug_print")
_CUSTOM_CALLS = "ffi_call", "pallas_call"
_FRAME_LIMIT = "jax_traceback_in_locations_limit"
_LOCATIONS = re.compile(r'^#loc.*\n| loc\((?:"[^"]*"|[^()])*\)', re.MULTILINE)


def lower(env: FlatEnv, name: str) -> JaxEnv:
    """Returns the compiled env. It is lowered once, for batches of any size and for any device."""
    state, _ = jax.eval_shape(env.reset, KEY)
    try:
        reset, first = _lower(env.reset, KEY)
        step, second = _lower(env.step, state, env.action, KEY)
    except _Obstacle as error:
        way_out = (
            "A two-player game has to be compiled."
            if env.rules.player
            else "To step it from Python under `jax.jit`, give `python_envs=16` to `from_jax`, or "
            "as an option of its id."
        )
        raise ValueError(
            f"{name} cannot be compiled into the training program. {error} {way_out}"
        ) from error.__cause__
    kind = JaxGame if env.rules.player else JaxEnv
    digest = hashlib.sha256((first + second).encode()).hexdigest()
    return kind(reset, step, env.observation_space, env.rules.action_space, env.time_limit, digest)


class _Obstacle(Exception):
    """Its text names the cause."""


def _lower(function: Callable[..., Nest], *one_env: Nest) -> tuple[LoweredFunction, str]:
    """Also returns the program as text, without the places in the source that it comes from."""
    function = jax.jit(function)
    _require_plain(jaxpr := jax.make_jaxpr(function)(*one_env).jaxpr)
    # The key is the last argument.
    has_chance = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][-1]
    function = with_products_written_out(function)
    (size,) = jax.export.symbolic_shape("batch")
    inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), one_env)
    try:
        with _without_stack_frames():
            export = jax.export.export(jax.jit(jax.vmap(function)), platforms=[_PLATFORM])
            exported = export(*inputs)
    except (NotImplementedError, TypeError, ValueError) as error:
        if op := re.search(r"primitive '(\w+)' not found for platform", str(error)):
            cause = f"It uses `{op[1]}`, for which JAX makes a custom call to a kernel of its own."
        else:
            cause = f"JAX cannot export it for batches of any size: {str(error)[:300]}"
        raise _Obstacle(cause) from error
    arguments, results = (
        [tf.TensorSpec(x.shape[1:], x.dtype) for x in values]
        for values in (exported.in_avals, exported.out_avals)
    )
    lowered = LoweredFunction(
        bytes(exported.mlir_module_serialized),
        exported.calling_convention_version,
        arguments,
        exported.module_kept_var_idx,
        jax.tree.unflatten(exported.out_tree, results),
        has_chance,
    )
    _require_readable(lowered)
    return lowered, _LOCATIONS.sub("", exported.mlir_module())


@contextlib.contextmanager
def _without_stack_frames() -> Iterator[None]:
    """TensorFlow's XLA loses track of some, and prints a warning for each."""
    before = jax.config.values[_FRAME_LIMIT]
    jax.config.update(_FRAME_LIMIT, 0)
    try:
        yield
    finally:
        jax.config.update(_FRAME_LIMIT, before)


def _require_plain(jaxpr: Any) -> None:
    for equation in equations(jaxpr):
        if _CALLBACKS.fullmatch(op := equation.primitive.name):
            raise _Obstacle(f"It has a host callback, `{op}`, which calls Python.")
        if op in _CUSTOM_CALLS:
            target = equation.params.get("target_name", op)
            raise _Obstacle(f"It makes the custom call `{target}`, which TensorFlow's XLA lacks.")


def _require_readable(function: LoweredFunction) -> None:
    """Has TensorFlow read the program, which takes far less time than compiling it."""
    inputs = [tf.TensorSpec((2, *x.shape), x.dtype) for x in function.inputs]
    traced = tf.function(function.__call__, jit_compile=True, autograph=False)
    try:
        traced.experimental_get_compiler_ir(*inputs)(stage="hlo_serialized")
    except (tf.errors.OpError, ValueError) as error:
        raise _Obstacle(
            f"TensorFlow {tf.__version__} cannot read what JAX {jax.__version__} writes, so "
            f"upgrade TensorFlow or install an older JAX. It says: {str(error)[:300]!r}."
        ) from error
