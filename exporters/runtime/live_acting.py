"""Acting with a policy's present weights, through the very functions that are exported."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from exporters.runtime import info, signatures
from exporters.runtime.acting import Actor
from exporters.runtime.interface import SEED_INPUT, VALUE, Arrays
from exporters.runtime.internals import direct_call
from exporters.runtime.session_function import SessionFunction

Call = Callable[[list[np.ndarray]], list[np.ndarray]]


def live_actor(policy: signatures.ExportablePolicy, make_seed: Callable[[], tf.Tensor]) -> Actor:
    """Returns an actor that traces each of its modes on first use."""
    spec = policy.spec

    @functools.cache
    def trace(greedy: bool, is_seeded: bool, with_info: bool) -> tuple[Call, list[str]]:
        judge = signatures.judging(policy, None if greedy else make_seed, None)
        if is_seeded:
            traced = signatures.trace_seeded(spec, signatures.drawing(policy, None))
        elif with_info:
            act = info.informing(spec, judge, functools.partial(info.explain, policy), greedy)
            traced = signatures.concrete(act, *signatures.tensor_specs(spec, None))
        else:
            traced = signatures.trace(spec, judge)
        # Drawing moves a seed on, which a session would do to its own copy.
        is_quick = (greedy or is_seeded) and SessionFunction.can_run(traced)
        # A dict of outputs flattens in the order of its keys.
        names = sorted(traced.structured_outputs)
        return _in_session(traced) if is_quick else _eagerly(traced), names

    def run(inputs: Arrays, greedy: bool, with_info: bool = False) -> Arrays:
        call, names = trace(greedy, SEED_INPUT in inputs, with_info)
        return dict(zip(names, call(list(inputs.values())), strict=True))

    def run_with_info(inputs: Arrays, greedy: bool) -> Arrays:
        results = run(inputs, greedy, with_info=True)
        # Asking the policy takes longer than acting, so only a NaN is a reason to.
        is_doubtful = np.isnan(results.get(VALUE, 0.0)).any()
        return info.without(results, info.unknown(policy)) if is_doubtful else results

    return Actor(spec, run, takes_seed=True, run_with_info=run_with_info)


def _in_session(traced: Any) -> Call:
    function = SessionFunction(traced)

    def call(arrays: list[np.ndarray]) -> list[np.ndarray]:
        function.refresh()
        return function(arrays)

    return call


def _eagerly(traced: Any) -> Call:
    call = direct_call(traced)
    return lambda arrays: [tensor.numpy() for tensor in call(list(map(tf.constant, arrays)))]
