"""Writing out the small matrix products of a physics step, which XLA is slow at in a batch."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

# Each term is an op to compile, and a larger product is worth a library call for each env.
_MOST_TERMS, _MOST_MULTIPLICATIONS = 32, 4096


def with_products_written_out(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function of one env in which each small product is a sum of elementwise ones."""

    def rewritten(*arguments: Any) -> Any:
        jaxpr, result = jax.make_jaxpr(function, return_shape=True)(*arguments)
        outputs = _run(jaxpr, {}, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(result), outputs)

    return rewritten


def equations(jaxpr: Any) -> Iterator[Any]:
    """Yields a jaxpr's ops, and once each those of the loops, branches and calls inside it."""
    pending, seen = [jaxpr], set()
    while pending:
        for equation in pending.pop().eqns:
            yield equation
            for value in equation.params.values():
                for inner in value if isinstance(value, tuple) else [value]:
                    if hasattr(inner, "eqns") and id(inner) not in seen:
                        seen.add(id(inner))
                        pending.append(inner)


def _run(closed: Any, done: dict[int, Any], *arguments: Any) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        primitive, inputs = equation.primitive, list(map(read, equation.invars))
        if _is_small_product(equation):
            outputs = [_product(*inputs, *equation.params["dimension_numbers"])]
        else:
            params = {key: _rewritten(x, done) for key, x in equation.params.items()}
            with equation.ctx.manager:
                outputs = primitive.bind(*inputs, **primitive.get_bind_params(params))
            outputs = outputs if primitive.multiple_results else [outputs]
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _rewritten(value: Any, done: dict[int, Any]) -> Any:
    """Goes into the body of a loop, a branch or a call."""
    if type(value) is tuple:
        return tuple(_rewritten(x, done) for x in value)
    if not isinstance(value, core.ClosedJaxpr) or not any(map(_is_small_product, equations(value))):
        return value
    if id(value) not in done:
        done[id(value)] = jax.make_jaxpr(functools.partial(_run, value, done))(*value.in_avals)
    return done[id(value)]


def _is_small_product(equation: Any) -> bool:
    if equation.primitive.name != "dot_general":
        return False
    left, _, result = kinds = [x.aval for x in (*equation.invars, *equation.outvars)]
    terms = math.prod(left.shape[axis] for axis in equation.params["dimension_numbers"][0][0])
    is_small = 0 < terms <= _MOST_TERMS and 0 < terms * result.size <= _MOST_MULTIPLICATIONS
    return is_small and all(x.dtype == np.float32 for x in kinds)


def _product(left: Any, right: Any, summed: Any, shared: Any) -> jax.Array:
    def arranged(x: Any, side: int) -> jax.Array:
        """As `[terms, shared axes, own axes]`."""
        first = *summed[side], *shared[side]
        x = jnp.moveaxis(x, first, range(len(first)))
        return x.reshape(-1, *x.shape[len(summed[side]) :])

    left, right, start = arranged(left, 0), arranged(right, 1), 1 + len(shared[0])
    own = left.ndim - start
    left = jnp.expand_dims(left, range(left.ndim, left.ndim + right.ndim - start))
    right = jnp.expand_dims(right, range(start, start + own))
    total = functools.reduce(jnp.add, (left[term] * right[term] for term in range(len(left))))
    # Or XLA would work it out again for each element that reads it.
    return jax.lax.optimization_barrier(total)
