"""Tracing an export's signatures with info."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from exporters.runtime import info, internals, signatures
from exporters.runtime.interface import GREEDY_WITH_INFO, SAMPLE_WITH_INFO
from exporters.saving import op_scan
from exporters.saving.folding import Folded


def info_tracer(
    policy: Folded,
    greedy: Any,
    drawing: Any,
    draw: Callable[..., signatures.Verdict],
    batch_size: int | None,
) -> Callable[[frozenset[str]], dict[str, Any]]:
    """Returns a function from the names to leave out to the signatures, if there is any info.

    Training may change what is known of the values between two saves. `greedy` and `drawing`
    are the policy's traces, and `draw` calls the latter with a seed.
    """
    has_info = any(info.has_info(x.structured_outputs) for x in (greedy, drawing))
    judges = {GREEDY_WITH_INFO: greedy, SAMPLE_WITH_INFO: draw} if has_info else {}
    # One trace serves all the signatures, as long as their workings have the same shapes.
    explain = tf.function(functools.partial(info.explain, policy), autograph=False)

    @functools.cache
    def trace(left_out: frozenset[str]) -> dict[str, Any]:
        def find_info(workings: dict[str, Any]) -> info.Info:
            return info.without(explain(workings), left_out)

        traced = {}
        for name, judge in judges.items():
            act = info.informing(policy.spec, judge, find_info, judge is greedy, batch_size)
            traced[name] = signatures.concrete(
                act, *signatures.tensor_specs(policy.spec, batch_size)
            )
        for function in internals.concrete_functions(explain):
            op_scan.require_servable(function)
        return traced

    return trace
