"""The flat, named tensor functions that both a live agent and its export act through."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator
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
    """Names a signature's inputs by their paths, changed only where TensorFlow cannot save them."""
    inputs: dict[str, tuple[str, ArraySpec]] = {}
    for part in ("observation", "state", "action_mask"):
        for path, leaf in named_leaves(getattr(spec, part), part):
            name = re.sub(r"[^A-Za-z0-9_./-]", "_", path)
            # Names must differ in more than case and punctuation.
            while (keyword := re.sub(r"\W", "_", name.lower())) in inputs:
                name += "_"
            inputs[keyword] = name, leaf
    return list(inputs.values())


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
    with without_renaming_warnings():
        return tf.function(autograph=False)(serve).get_concrete_function(*signature)


@contextlib.contextmanager
def without_renaming_warnings() -> Iterator[None]:
    """TensorFlow warns of each input name with a slash, though the signature keeps the name."""

    def keep(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        return "will be renamed to" not in message and "Sanitizing to" not in message

    logger = logging.getLogger("absl")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


def _check_output(name: str, tensor: tf.Tensor | None, spec: ArraySpec) -> None:
    expected = tf.TensorSpec((None, *spec.shape), spec.dtype)
    if tensor is None or not expected.is_compatible_with(tensor):
        raise ValueError(
            f"By its spec, the policy must return `{name}` as a batch of {spec}. Received: {tensor}"
        )
