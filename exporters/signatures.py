"""The flat, named tensor functions that both a live agent and its export act through."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf

from exporters.quiet import without_advice
from exporters.specs import ArraySpec, Nest, PolicySpec, named_leaves, pack, spec_to_json

GREEDY_SIGNATURE = "serving_default"
SAMPLE_SIGNATURE = "sample"
DESCRIBE_SIGNATURE = "describe"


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
    """Names a signature's inputs by their paths."""
    paths, leaves = zip(
        *named_leaves(spec.observation, "observation"),
        *named_leaves(spec.state, "state"),
        *named_leaves(spec.action_mask, "action_mask"),
        strict=True,
    )
    return list(zip(savable_names(paths), leaves, strict=True))


def output_specs(spec: PolicySpec) -> list[tuple[str, ArraySpec]]:
    """Names a signature's outputs."""
    return named_leaves(spec.action, "action") + named_leaves(spec.state, "state")


def savable_names(paths: Sequence[str]) -> list[str]:
    """Changes the names of inputs only where TensorFlow cannot save them."""
    names: dict[str, str] = {}
    for path in paths:
        name = re.sub(r"[^A-Za-z0-9_./-]", "_", path)
        # Names must differ in more than case and punctuation.
        while (keyword := re.sub(r"\W", "_", name.lower())) in names:
            name += "_"
        names[keyword] = name
    return list(names.values())


def serve(
    policy: ExportablePolicy, tensors: Sequence[tf.Tensor], seed: tf.Tensor | None = None
) -> dict[str, tf.Tensor]:
    """Calls the policy on tensors in the order of `input_specs`, and names its outputs."""
    spec = policy.spec
    observation, state, mask = pack((spec.observation, spec.state, spec.action_mask), tensors)
    action, state = policy.serve(observation, state, mask, seed)
    outputs = dict(named_leaves(action, "action") + named_leaves(state, "state"))
    return {name: _conform(name, outputs.get(name), leaf) for name, leaf in output_specs(spec)}


def trace(
    policy: ExportablePolicy,
    make_seed: Callable[[], tf.Tensor] | None = None,
    batch_size: int | None = None,
) -> Any:
    """Returns the policy as a concrete function of named tensors, greedy if it has no seed.

    XLA stays off, because a stock TF Serving refuses to compile.
    """
    specs = [
        tf.TensorSpec((batch_size, *leaf.shape), leaf.dtype, name)
        for name, leaf in input_specs(policy.spec)
    ]

    def act(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = serve(policy, _checked(tensors, specs), make_seed() if make_seed else None)
        for tensor in outputs.values():
            tensor.set_shape((batch_size, *tensor.shape[1:]))
        return outputs

    return concrete(act, *specs)


def trace_description(spec: PolicySpec) -> Any:
    """Returns a signature that gives the spec as JSON, once a row, so that batching can run it."""
    text = json.dumps(spec_to_json(spec))

    def describe(rows: tf.Tensor) -> dict[str, tf.Tensor]:
        # A server must not be made to copy a long text for each of a million rows.
        first = tf.cast(tf.range(tf.size(rows)) < 64, tf.int32)
        return {"spec": tf.gather(["", text], first)}

    return concrete(describe, tf.TensorSpec((None,), tf.int32, "rows"))


def concrete(function: Callable[..., Any], *specs: Any) -> Any:
    """Traces a function of tensors."""
    with without_advice():
        return tf.function(function, autograph=False).get_concrete_function(*specs)


def _checked(tensors: Sequence[tf.Tensor], specs: list[tf.TensorSpec]) -> list[tf.Tensor]:
    """TF Serving checks no shape, and a wrong one might broadcast to a wrong answer."""
    checked = [
        tf.ensure_shape(tensor, spec.shape, f"shape_of_{spec.name}")
        for tensor, spec in zip(tensors, specs, strict=True)
    ]
    if len(checked) == 1 or specs[0].shape[0]:
        return checked
    sizes = tf.stack([tf.shape(tensor)[0] for tensor in checked])
    names = ", ".join(spec.name for spec in specs)
    message = f"The inputs {names} must have one batch size. Received:"
    same = tf.raw_ops.Assert(
        condition=tf.reduce_all(sizes == sizes[0]), data=[message, sizes], summarize=len(specs)
    )
    with tf.control_dependencies([same]):
        return list(map(tf.identity, checked))


def _conform(name: str, tensor: tf.Tensor | None, spec: ArraySpec) -> tf.Tensor:
    expected = tf.TensorSpec((None, *spec.shape), spec.dtype)
    if tensor is None or not expected.is_compatible_with(tensor):
        raise ValueError(
            f"By its spec, the policy must return `{name}` as a batch of {spec}. Received: {tensor}"
        )
    return tf.ensure_shape(tensor, expected.shape)
