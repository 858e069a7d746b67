"""The functions and signatures that programs written for TF-Agents' exports call."""

import collections
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from exporters.formats.specs import Nest, pack
from exporters.runtime.interface import ACTION_SIGNATURE, output_specs, savable_names
from exporters.runtime.quiet import without_advice
from exporters.runtime.signatures import ExportablePolicy, concrete, refuse_bad_rows
from exporters.tf_agents import spec_helpers, time_steps
from exporters.tf_agents.spec_helpers import add_batch_dim
from exporters.tf_agents.time_steps import InputFnAndSpecType, InputFnType, PolicyStep, TimeStep


# TensorFlow Probability's own classes could not be loaded on a host without that package.
class Categorical(NamedTuple):
    logits: tf.Tensor


class Deterministic(NamedTuple):
    loc: tf.Tensor


class LegacyFunctions:
    """Wraps the traced function of the greedy signature, so that old and new clients run one graph.

    Attributes:
        functions: The attributes of the loaded object, by name.
        signatures: The same but for `distribution`, with flat inputs and outputs.
        input_spec: The arguments of `action`, without their batch dimension.
        step_spec: Its result, likewise.
        state_spec: The result of `get_initial_state`, likewise.
    """

    def __init__(
        self,
        policy: ExportablePolicy,
        greedy: Any,
        batch_size: int | None,
        use_paths: bool,
        input_fn_and_spec: InputFnAndSpecType | None,
    ) -> None:
        self._policy, self._greedy, self._batch_size = policy, greedy, batch_size
        self._input_fn: InputFnType | None
        self._input_fn, example_spec = input_fn_and_spec or (None, None)
        rename = spec_helpers.rename_spec_with_nest_paths if use_paths else _with_own_names
        step = time_steps.policy_step_spec(policy.spec)
        self._argument_spec = _savable(rename((time_steps.time_step_spec(policy.spec), step.state)))
        self.step_spec, self.state_spec = rename(step), rename(step.state)
        self.input_spec = self._argument_spec if self._input_fn is None else (example_spec,)
        if self._input_fn is not None:
            _with_own_names(example_spec)

        inputs = tf.nest.map_structure(lambda x: add_batch_dim(x, [batch_size]), self.input_spec)
        sizes = () if batch_size else (tf.TensorSpec((), tf.int32, "batch_size"),)
        self.functions = {ACTION_SIGNATURE: self._acting(self._action, inputs)}
        self.functions |= {
            "distribution": self._acting(self._distribution, inputs),
            "get_initial_state": _traced(self._fixed_state if batch_size else self._state, sizes),
        }
        self.signatures = {
            ACTION_SIGNATURE: self._flat(ACTION_SIGNATURE, inputs, self.step_spec),
            "get_initial_state": self._flat("get_initial_state", sizes, self.state_spec),
        }

    def add_reader(self, name: str, variables: Nest) -> None:
        """Adds a function that reads variables. Its signature names each by its dtype."""
        self.functions[name] = _traced(lambda: tf.nest.map_structure(tf.identity, variables), ())
        self.signatures[name] = self._flat(
            name, (), tf.nest.map_structure(lambda variable: variable.dtype, variables)
        )

    def _acting(self, method: Callable[..., PolicyStep], inputs: tuple[Nest, ...]) -> Any:
        def from_example(example: Nest) -> PolicyStep:
            return method(*self._parse(example))

        def from_time_step(time_step: TimeStep, policy_state: Nest = ()) -> PolicyStep:
            return method(time_step, policy_state)

        return _traced(from_time_step if self._input_fn is None else from_example, inputs)

    def _parse(self, example: Nest) -> tuple[TimeStep, Nest]:
        assert self._input_fn is not None
        arguments, specs = self._input_fn(example), self._argument_spec
        tensors, leaves = tf.nest.flatten(arguments), tf.nest.flatten(specs)
        wanted = [add_batch_dim(leaf, [self._batch_size]) for leaf in leaves]
        pairs = zip(wanted, tensors, strict=False)
        if len(tensors) != len(leaves) or not all(s.is_compatible_with(x) for s, x in pairs):
            raise ValueError(
                f"The function in `input_fn_and_spec` must return a batch of {specs}. "
                f"Received: {arguments}"
            )
        shaped = [tf.ensure_shape(x, spec.shape) for x, spec in zip(tensors, wanted, strict=True)]
        return tf.nest.pack_sequence_as(specs, shaped)

    def _inputs(self, time_step: TimeStep, state: Nest) -> tuple[Nest, Nest, Nest]:
        def restart(leaf: tf.Tensor) -> tf.Tensor:
            is_first = time_step.step_type == time_steps.FIRST
            rows = tf.reshape(is_first, (tf.shape(leaf)[0], *[1] * (leaf.shape.rank - 1)))
            return tf.where(rows, tf.zeros((), leaf.dtype), leaf)

        observation, mask = time_steps.take_mask(self._policy.spec, time_step.observation)
        return observation, tf.nest.map_structure(restart, state), mask

    def _action(self, time_step: TimeStep, state: Nest) -> PolicyStep:
        spec = self._policy.spec
        verdict = self._greedy(*tf.nest.flatten(self._inputs(time_step, state)))
        # TF-Agents' loader tries a policy on zeros, whether or not they are in its spaces.
        numbers = [x for x in tf.nest.flatten(time_step) if x.dtype != tf.string]
        sizes = [tf.abs(tf.cast(x, tf.float32)) for x in numbers]
        is_trial = tf.add_n([tf.reduce_sum(x) for x in sizes]) <= 0
        outputs = refuse_bad_rows(spec, verdict, excused=is_trial)
        ordered = [outputs[name] for name, _ in output_specs(spec)]
        return PolicyStep(*pack((spec.action, spec.state), ordered))

    def _distribution(self, time_step: TimeStep, state: Nest) -> PolicyStep:
        # Calling what has been traced already is quicker than tracing it again.
        act = self._action if self._input_fn else self.functions[ACTION_SIGNATURE]
        step, find = act(time_step, state), getattr(self._policy, "serve_logits", None)
        logits = find(*self._inputs(time_step, state)) if find else None
        if logits is None:
            return step._replace(action=tf.nest.map_structure(Deterministic, step.action))
        return step._replace(action=Categorical(logits))

    def _state(self, batch_size: tf.Tensor) -> Nest:
        return tf.nest.map_structure(
            lambda leaf: tf.zeros((batch_size, *leaf.shape), leaf.dtype), self._policy.spec.state
        )

    def _fixed_state(self) -> Nest:
        return self._state(self._batch_size)

    def _flat(self, name: str, inputs: tuple[Nest, ...], outputs: Nest) -> Any:
        def signature(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
            result = self.functions[name](*tf.nest.pack_sequence_as(inputs, tensors))
            pairs = zip(tf.nest.flatten(outputs), tf.nest.flatten(result), strict=True)
            return {leaf.name: tensor for leaf, tensor in pairs}

        return concrete(signature, *tf.nest.flatten(inputs))


def _traced(function: Callable[..., Any], inputs: tuple[Nest, ...]) -> Any:
    traced = tf.function(function, autograph=False)
    with without_advice():
        traced.get_concrete_function(*inputs)
    return traced


def _savable(specs: Nest) -> Nest:
    leaves = tf.nest.flatten(specs)
    names = savable_names([leaf.name for leaf in leaves])
    return tf.nest.pack_sequence_as(specs, list(map(tf.TensorSpec.from_spec, leaves, names)))


def _with_own_names(specs: Nest) -> Nest:
    counts: Mapping[str, int] = collections.Counter(leaf.name for leaf in tf.nest.flatten(specs))
    for name, count in counts.items():
        if count > 1 or not name:
            problem = f"{count} have the name {name!r}" if name else "one has none"
            raise ValueError(
                f"Each spec needs a name of its own to be a signature's key, and {problem}. "
                "Name the specs apart, or let paths be the keys with `use_nest_path_signatures`."
            )
    return tf.nest.map_structure(lambda leaf: add_batch_dim(leaf, ()), specs)
