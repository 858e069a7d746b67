"""`policy_specs.pbtxt`: a policy's specs, laid out as TF-Agents lays them out."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf.struct_pb2 import StructuredValue

from exporters.specs import ArraySpec, Nest, PolicySpec

POLICY_SPECS_PBTXT = "policy_specs.pbtxt"


def write_specs(spec: PolicySpec, folder: Path) -> None:
    """Writes the spec file into `folder`."""
    observation = spec.observation
    if spec.action_mask:
        # A TF-Agents time step has no field for a mask, which travels in the observation.
        observation = {"observation": observation, "action_mask": spec.action_mask}
    step_type = ArraySpec((), "int32")
    trajectory = {
        "step_type": step_type,
        "observation": observation,
        "action": spec.action,
        "policy_info": (),
        "next_step_type": step_type,
        "reward": ArraySpec((), "float32"),
        "discount": ArraySpec((), "float32", 0, 1),
    }
    root = StructuredValue()
    fields = root.dict_value.fields
    named_tuple = fields["collect_data_spec"].named_tuple_value
    named_tuple.name = "Trajectory"
    for key, nest in trajectory.items():
        _encode(nest, key.removeprefix("next_"), named_tuple.values.add(key=key).value)
    _encode(spec.state, "state", fields["policy_state_spec"])
    (folder / POLICY_SPECS_PBTXT).write_text(text_format.MessageToString(root), encoding="utf-8")


def read_specs(folder: Path, masked: bool) -> PolicySpec:
    """Reads the spec file in `folder`. `masked` says whether the policy takes a mask."""
    path = folder / POLICY_SPECS_PBTXT
    try:
        root = text_format.Parse(path.read_text(encoding="utf-8-sig"), StructuredValue())
        fields = root.dict_value.fields
        pairs = fields["collect_data_spec"].named_tuple_value.values
        trajectory = {pair.key: _decode(pair.value) for pair in pairs}
        observation, mask = trajectory["observation"], ()
        if masked:
            observation, mask = observation["observation"], observation["action_mask"]
        state = _decode(fields["policy_state_spec"])
        return PolicySpec(observation, trajectory["action"], mask, state)
    except (text_format.ParseError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"'{path}' is damaged ({error}). Export the policy again.") from error


def _encode(nest: Nest, name: str, target: StructuredValue) -> None:
    if isinstance(nest, Mapping):
        for key in sorted(nest):
            _encode(nest[key], f"{name}/{key}", target.dict_value.fields[key])
    elif isinstance(nest, tuple):
        target.tuple_value.SetInParent()
        for index, child in enumerate(nest):
            _encode(child, f"{name}/{index}", target.tuple_value.values.add())
    else:
        leaf = target.bounded_tensor_spec_value if nest.bounded else target.tensor_spec_value
        leaf.name = name
        leaf.shape.CopyFrom(tf.TensorShape(nest.shape).as_proto())
        leaf.dtype = tf.as_dtype(nest.dtype).as_datatype_enum
        if nest.bounded:
            leaf.minimum.CopyFrom(tf.make_tensor_proto(nest.minimum))
            leaf.maximum.CopyFrom(tf.make_tensor_proto(nest.maximum))


def _decode(value: StructuredValue) -> Nest:
    kind = value.WhichOneof("kind")
    if kind == "dict_value":
        fields = value.dict_value.fields
        return {key: _decode(fields[key]) for key in sorted(fields)}
    if kind == "tuple_value":
        return tuple(_decode(child) for child in value.tuple_value.values)
    if kind not in ("tensor_spec_value", "bounded_tensor_spec_value"):
        raise ValueError(f"expected an array spec, a dict or a tuple, but found {kind}")
    leaf = getattr(value, kind)
    bounds = (leaf.minimum, leaf.maximum) if kind == "bounded_tensor_spec_value" else ()
    return ArraySpec(
        tuple(tf.TensorShape(leaf.shape).as_list()),
        np.dtype(tf.as_dtype(leaf.dtype).as_numpy_dtype),
        *map(tf.make_ndarray, bounds),
    )
