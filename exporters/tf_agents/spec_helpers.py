"""The functions for specs that TF-Agents' `policy_saver` module offers."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from exporters.formats.specs import ArraySpec, Nest
from exporters.runtime.internals import flat_paths
from exporters.tf_agents.time_steps import TimeStep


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
