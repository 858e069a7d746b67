"""Acting with a policy's present weights, through the very functions that are exported."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from exporters.runtime import signatures
from exporters.runtime.acting import Actor
from exporters.runtime.graph_session import Arrays
from exporters.runtime.internals import direct_call
from exporters.runtime.session_function import SessionFunction

Call = Callable[[list[np.ndarray]], list[np.ndarray]]


def live_actor(policy: signatures.ExportablePolicy, make_seed: Callable[[], tf.Tensor]) -> Actor:
    """Returns an actor that traces each of its modes on first use."""
    calls: dict[tuple[bool, bool], Call] = {}
    # A dict of outputs flattens in the order of its keys.
    names = sorted(name for name, _ in signatures.output_specs(policy.spec))

    def trace(greedy: bool, is_seeded: bool) -> Call:
        if is_seeded:
            traced = signatures.trace_seeded(policy.spec, signatures.drawing(policy, None))
        else:
            judge = signatures.judging(policy, None if greedy else make_seed, None)
            traced = signatures.trace(policy.spec, judge)
        # Drawing moves a seed on, which a session would do to its own copy.
        is_quick = (greedy or is_seeded) and SessionFunction.can_run(traced)
        return _in_session(traced) if is_quick else _eagerly(traced)

    def run(inputs: Arrays, greedy: bool) -> Arrays:
        if (mode := (greedy, signatures.SEED_INPUT in inputs)) not in calls:
            calls[mode] = trace(*mode)
        return dict(zip(names, calls[mode](list(inputs.values())), strict=True))

    return Actor(policy.spec, run, takes_seed=True)


def _in_session(traced: Any) -> Call:
    function = SessionFunction(traced)

    def call(arrays: list[np.ndarray]) -> list[np.ndarray]:
        function.refresh()
        return function(arrays)

    return call


def _eagerly(traced: Any) -> Call:
    call = direct_call(traced)
    return lambda arrays: [tensor.numpy() for tensor in call(list(map(tf.constant, arrays)))]
