"""Acting with a policy's present weights, through the very functions that are exported."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from exporters import signatures
from exporters.acting import Actor
from exporters.direct_call import direct_call
from exporters.graph_session import Arrays


def live_actor(policy: signatures.ExportablePolicy, make_seed: Callable[[], tf.Tensor]) -> Actor:
    """Returns an actor that traces each of its two modes on first use."""
    calls: dict[bool, Any] = {}
    # A dict of outputs flattens in the order of its keys.
    names = sorted(name for name, _ in signatures.output_specs(policy.spec))

    def run(inputs: Arrays, greedy: bool) -> Arrays:
        if greedy not in calls:
            calls[greedy] = direct_call(signatures.trace(policy, None if greedy else make_seed))
        tensors = calls[greedy](list(map(tf.constant, inputs.values())))
        return {name: tensor.numpy() for name, tensor in zip(names, tensors, strict=True)}

    return Actor(policy.spec, run)
