"""TF-Agents' view of a policy: its named tuples, and its ways with specs."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from exporters.formats.arrays import MASK_KEY
from exporters.formats.specs import ArraySpec, Nest, PolicySpec, named_leaves, pack
from exporters.runtime.internals import flat_paths

FIRST, MIDDLE = 0, 1

InputFnType: TypeAlias = Callable[[Nest], tuple[Nest, Nest]]
InputFnAndSpecType: TypeAlias = tuple[InputFnType, Nest]


# A loaded function knows a named tuple by its name and fields, so these pass for TF-Agents' own.
class TimeStep(NamedTuple):
    step_type: Nest
    reward: Nest
    discount: Nest
    observation: Nest


class PolicyStep(NamedTuple):
    action: Nest
    state: Nest = ()
    info: Nest = ()


class Trajectory(NamedTuple):
    step_type: Nest
    observation: Nest
    action: Nest
    policy_info: Nest
    next_step_type: Nest
    reward: Nest
    discount: Nest


def time_step_spec(spec: PolicySpec) -> TimeStep:
    """Returns named specs. A time step has no field for a mask, which joins the observation."""
    observation = _named(spec.observation, "observation")
    if spec.action_mask:
        rest = observation if isinstance(observation, Mapping) else {"observation": observation}
        observation = {**rest, MASK_KEY: _named(spec.action_mask, MASK_KEY)}
    return TimeStep(
        ArraySpec((), "int32", name="step_type"),
        ArraySpec((), "float32", name="reward"),
        ArraySpec((), "float32", 0, 1, name="discount"),
        observation,
    )


def policy_step_spec(spec: PolicySpec) -> PolicyStep:
    """Returns named specs."""
    return PolicyStep(_named(spec.action, "action"), _named(spec.state, "state"))


def take_mask(spec: PolicySpec, observation: Nest) -> tuple[Nest, Nest]:
    """Splits a time step's observation into the policy's own and its mask."""
    if not spec.action_mask:
        return observation, ()
    if isinstance(spec.observation, Mapping):
        return {key: observation[key] for key in spec.observation}, observation[MASK_KEY]
    return observation["observation"], observation[MASK_KEY]


def add_batch_dim(spec: Any, outer_dims: Sequence[int | None]) -> tf.TensorSpec:
    """Returns one spec as a `tf.TensorSpec` of the same name, with `outer_dims` in front."""
    shape = tf.TensorShape(outer_dims).concatenate(spec.shape)
    return tf.TensorSpec(shape, spec.dtype, spec.name)


def rename_spec_with_nest_paths(spec: Nest) -> Nest:
    """Returns a nest of specs as `tf.TensorSpec`s, each named by its path, such as `0/reward`."""
    renamed = [
        tf.TensorSpec(leaf.shape, leaf.dtype, "/".join(map(str, path)))
        for path, leaf in zip(flat_paths(spec), tf.nest.flatten(spec), strict=True)
    ]
    return tf.nest.pack_sequence_as(spec, renamed)


def specs_from_collect_data_spec(loaded_policy_specs: Mapping[str, Nest]) -> dict[str, Nest]:
    """Sorts the contents of a spec file by their use, as nests of `ArraySpec`s.

    Args:
        loaded_policy_specs: The file's `collect_data_spec` and `policy_state_spec`, as
            `read_policy_specs` or TF-Agents decodes them.

    Returns:
        Those two, with `time_step_spec`, `action_spec` and `info_spec`.
    """
    specs = tf.nest.map_structure(_as_array_spec, dict(loaded_policy_specs))
    data = specs["collect_data_spec"]
    return {
        "collect_data_spec": data,
        "time_step_spec": TimeStep(*(getattr(data, field) for field in TimeStep._fields)),
        "action_spec": data.action,
        "policy_state_spec": specs["policy_state_spec"],
        "info_spec": data.policy_info,
    }


def _as_array_spec(spec: Any) -> ArraySpec:
    if isinstance(spec, ArraySpec):
        return spec
    bounds = getattr(spec, "minimum", None), getattr(spec, "maximum", None)
    return ArraySpec(spec.shape, tf.as_dtype(spec.dtype).as_numpy_dtype, *bounds, name=spec.name)


def _named(nest: Nest, whole: str) -> Nest:
    """Names each unnamed leaf by its path within the nest, and a bare leaf as the whole."""
    leaves = [
        dataclasses.replace(leaf, name=leaf.name or path[1:].replace("/", "_") or whole)
        for path, leaf in named_leaves(nest, "")
    ]
    return pack(nest, leaves)
