"""The flat, named tensor functions that both a live agent and its export act through."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from exporters.formats import arrays
from exporters.formats.specs import ArraySpec, Nest, PolicySpec, named_leaves, pack
from exporters.runtime import guards
from exporters.runtime.interface import (
    NO_ACTION,
    SEED_INPUT,
    accepted_specs,
    input_specs,
    output_specs,
)
from exporters.runtime.quiet import without_advice

# A server must not be made to copy a long text for each of a million rows.
_MOST_DESCRIBED_BYTES = 2**26


class ExportablePolicy(Protocol):
    """Any object with these two members can be exported.

    An agent's policy has more, which let an export do better by it:

    - `serve_with_scores` is `serve`, and returns all of a `Served`.
    - `explain` turns the `workings` of that into the info.
    - `value_scale` gives the unit and the offset that bring the info's values to the env's units.
    - `has_value_unit` is False if that is not known, and the info then has no values.
    - `serve_logits` gives the logits of `sample`, if the action is one choice.
    - `seen` is an `ObservationSample` from training, to check the export on.
    - `reservoir` is a `Reservoir` from training, whose statistics the export holds.
    - `wrappers` is the `WrapperStack` of the env that it was trained in.
    """

    @property
    def spec(self) -> PolicySpec:
        """What the policy takes and returns."""

    def serve(
        self, observation: Nest, state: Nest, action_mask: Nest, seed: tf.Tensor | None
    ) -> tuple[Nest, ...]:
        """Returns `(action, next_state)` for a batch, using TensorFlow ops only.

        Zeros are the initial state. With `seed=None` the action is the greedy one. Otherwise it
        is drawn with stateless random ops from `seed`, an `int32[2]`. A third value, if there is
        one, is the dict of tensors that `act_with_info` gives.
        """


class Served(NamedTuple):
    """What a policy makes of a batch."""

    action: Nest
    state: Nest
    scores: list[tf.Tensor] | None = None  # The floats that the action is chosen by.
    workings: Nest = ()  # A dict of what the info is found from, or without `explain` the info.


class Verdict(NamedTuple):
    """A policy's answers to a batch, before any row is refused."""

    outputs: dict[str, tf.Tensor]  # With the actions of bad rows marked.
    legal: dict[str, tf.Tensor]  # The good rows of each input that can have bad ones.
    sound: list[tf.Tensor]  # The rows whose scores are finite, if there are any scores.
    scores: list[tf.Tensor]
    workings: Nest


def serve(
    policy: ExportablePolicy, tensors: Sequence[tf.Tensor], seed: tf.Tensor | None = None
) -> tuple[dict[str, tf.Tensor], list[tf.Tensor], Nest]:
    """Calls the policy on tensors in the order of `input_specs`.

    Returns its outputs by name, its scores and its workings. Float actions stand in for scores.
    """
    spec = policy.spec
    observation, state, mask = pack((spec.observation, spec.state, spec.action_mask), tensors)
    action, state, scores, workings = serve_with_scores(policy, observation, state, mask, seed)
    outputs = dict(named_leaves(action, "action") + named_leaves(state, "state"))
    outputs = {name: _fitting(name, outputs.get(name), x) for name, x in output_specs(spec)}
    if scores is None:
        actions = named_leaves(spec.action, "action")
        scores = [outputs[name] for name, leaf in actions if leaf.dtype.kind == "f"]
    return outputs, scores, workings


def serve_with_scores(policy: Any, *arguments: Any) -> Served:
    """Calls a policy's method of this name. Without one, the scores are None."""
    # A `serve` that has been overridden or replaced is the policy, and must not be passed by.
    if keeps_up(policy, "serve_with_scores", ["serve"]):
        return Served(*policy.serve_with_scores(*arguments))
    action, state, *info = policy.serve(*arguments)
    if not (len(info) <= 1 and all(isinstance(x, dict) for x in info)):
        raise ValueError(
            f"After the action and the state, `serve` may return one dict. Received: {info}"
        )
    return Served(action, state, None, *info)


def keeps_up(policy: Any, method: str, others: Sequence[str]) -> bool:
    """Whether a policy has a method, and none of the others has been overridden without it."""
    for holder in (policy, *type(policy).__mro__):
        names = getattr(holder, "__dict__", {})
        if method in names or any(name in names for name in others):
            return method in names
    return False


def tensor_specs(spec: PolicySpec, batch_size: int | None) -> list[tf.TensorSpec]:
    """Returns a signature's inputs."""
    return [tf.TensorSpec((batch_size, *x.shape), x.dtype, name) for name, x in input_specs(spec)]


def judging(
    policy: ExportablePolicy, make_seed: Callable[[], tf.Tensor] | None, batch_size: int | None
) -> Callable[..., Verdict]:
    """Returns the policy as a function of flat tensors, greedy if it has no seed."""
    inputs, specs = dict(accepted_specs(policy.spec)), tensor_specs(policy.spec, batch_size)
    states = [name for name, _ in named_leaves(policy.spec.state, "state")]
    first_state = len(named_leaves(policy.spec.observation, "observation"))

    def judge(*tensors: tf.Tensor) -> Verdict:
        safe, flags = zip(
            *map(guards.screen, inputs.values(), _checked(tensors, specs)), strict=True
        )
        outputs, scores, workings = serve(policy, safe, make_seed() if make_seed else None)
        sound = guards.sound_rows(scores)
        good = guards.every([*flags, sound])
        # A bad row leaves the memory as it was, so that the next good one is answered rightly.
        others = dict(zip(states, safe[first_state:], strict=False))
        for name, leaf in output_specs(policy.spec):
            other = others[name] if name in others else guards.marker(leaf)
            if good is not None and other is not None:
                outputs[name] = guards.keep_rows(good, outputs[name], other)
            outputs[name] = tf.ensure_shape(outputs[name], (batch_size, *leaf.shape))
        legal = {name: x for name, x in zip(inputs, flags, strict=True) if x is not None}
        return Verdict(outputs, legal, [] if sound is None else [sound], scores, workings)

    return judge


def drawing(policy: ExportablePolicy, batch_size: int | None) -> Any:
    """Returns the traced policy as a function of a seed, and then of flat tensors."""

    def judge(seed: tf.Tensor, *tensors: tf.Tensor) -> Verdict:
        return judging(policy, lambda: seed, batch_size)(*tensors)

    return concrete(judge, tf.TensorSpec((2,), tf.int32), *tensor_specs(policy.spec, batch_size))


def refuse_bad_rows(
    spec: PolicySpec, verdict: Verdict, excused: tf.Tensor | None = None
) -> dict[str, tf.Tensor]:
    """Returns the outputs, which fail if any row is bad, unless the batch is `excused`."""
    rules = [
        (verdict.legal[name], f"`{name}` must be {arrays.requirement(leaf)}.")
        for name, leaf in accepted_specs(spec)
        if name in verdict.legal
    ]
    passed: list[tf.Operation] = []
    # In turn, since a NaN input also makes NaN scores, and it is the input that is to blame.
    for rows, message in [*rules, *((rows, NO_ACTION) for rows in verdict.sound)]:
        holds = tf.reduce_all(rows, 0) if excused is None else tf.reduce_all(rows, 0) | excused
        with tf.control_dependencies(passed):
            passed = [tf.raw_ops.Assert(condition=holds, data=[message])]
    with tf.control_dependencies(passed):
        return {name: tf.identity(tensor) for name, tensor in verdict.outputs.items()}


def trace(spec: PolicySpec, judge: Callable[..., Verdict], batch_size: int | None = None) -> Any:
    """Returns an acting signature: a concrete function of named tensors.

    XLA stays off, because a stock TF Serving refuses to compile.
    """

    def act(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        return refuse_bad_rows(spec, judge(*tensors))

    return concrete(act, *tensor_specs(spec, batch_size))


def trace_seeded(spec: PolicySpec, draw: Any, batch_size: int | None = None) -> Any:
    """Returns a signature around `drawing`. Its last input has a seed a row, as batching needs."""
    seeds_spec = tf.TensorSpec((batch_size, 2), tf.int32, SEED_INPUT)

    def act(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        (seeds,) = _checked(tensors[-1:], [seeds_spec])
        # A sum, since an empty batch has no first row.
        return refuse_bad_rows(spec, draw(tf.reduce_sum(seeds[:1], 0), *tensors[:-1]))

    return concrete(act, *tensor_specs(spec, batch_size), seeds_spec)


def trace_description(description: dict[str, Any]) -> Any:
    """Returns a signature that gives this as JSON, once a row, so that batching can run it."""
    text = json.dumps(description)
    most = max(_MOST_DESCRIBED_BYTES // len(text), 1024)

    def describe(rows: tf.Tensor) -> dict[str, tf.Tensor]:
        message = f"`rows` must have at most {most} elements. One is enough."
        fits = tf.raw_ops.Assert(condition=tf.size(rows) <= most, data=[message])
        with tf.control_dependencies([fits]):
            return {"spec": tf.fill([tf.minimum(tf.size(rows), most)], text)}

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


def _fitting(name: str, tensor: tf.Tensor | None, spec: ArraySpec) -> tf.Tensor:
    expected = tf.TensorSpec((None, *spec.shape), spec.dtype)
    if tensor is None or not expected.is_compatible_with(tensor):
        raise ValueError(
            f"By its spec, the policy must return `{name}` as a batch of {spec}. Received: {tensor}"
        )
    if tensor.shape.rank is not None and tensor.shape[1:].is_fully_defined():
        return tensor
    return tf.ensure_shape(tensor, expected.shape)
