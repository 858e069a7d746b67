"""The flat, named tensor functions that both a live agent and its export act through."""

from collections.abc import Callable
from typing import Any, Protocol

import tensorflow as tf

from exporters.specs import ArraySpec, Nest, PolicySpec, named_leaves, pack

GREEDY_SIGNATURE = "serving_default"
SAMPLE_SIGNATURE = "sample"


class ExportablePolicy(Protocol):
    """Any object with these two members can be exported."""

    @property
    def spec(self) -> PolicySpec:
        """What the policy takes and returns."""

    def serve(
        self, observation: Nest, state: Nest, action_mask: Nest, seed: tf.Tensor | None
    ) -> tuple[Nest, Nest]:
        """Returns `(action, next_state)` for a batch, using TensorFlow ops only.

        Zeros are the initial state. With `seed=None` the action is the greedy one. Otherwise it
        is drawn with stateless random ops from `seed`, an `int32[2]`.
        """


def input_specs(spec: PolicySpec) -> list[tuple[str, ArraySpec]]:
    """Names a signature's inputs."""
    parts = ("observation", "state", "action_mask")
    return [leaf for part in parts for leaf in named_leaves(getattr(spec, part), part)]


def output_specs(spec: PolicySpec) -> list[tuple[str, ArraySpec]]:
    """Names a signature's outputs."""
    return named_leaves(spec.action, "action") + named_leaves(spec.state, "state")


def trace(policy: ExportablePolicy, make_seed: Callable[[], tf.Tensor] | None = None) -> Any:
    """Returns the policy as a concrete function of named tensors, greedy if it has no seed.

    XLA stays off, because a stock TF Serving refuses to compile.
    """
    spec = policy.spec

    def serve(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        observation, state, mask = pack((spec.observation, spec.state, spec.action_mask), tensors)
        action, state = policy.serve(observation, state, mask, make_seed() if make_seed else None)
        outputs = dict(named_leaves(action, "action") + named_leaves(state, "state"))
        for name, expected in output_specs(spec):
            _check_output(name, outputs.get(name), expected)
        return {
            name: tf.ensure_shape(outputs[name], (None, *expected.shape))
            for name, expected in output_specs(spec)
        }

    signature = [
        tf.TensorSpec((None, *leaf.shape), leaf.dtype, name) for name, leaf in input_specs(spec)
    ]
    return tf.function(autograph=False)(serve).get_concrete_function(*signature)


def _check_output(name: str, tensor: tf.Tensor | None, spec: ArraySpec) -> None:
    expected = tf.TensorSpec((None, *spec.shape), spec.dtype)
    if tensor is None or not expected.is_compatible_with(tensor):
        raise ValueError(
            f"By its spec, the policy must return `{name}` as a batch of {spec}. Received: {tensor}"
        )
