"""Acting through the `action` signature, which is all that TF-Agents' own exports have."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from exporters.formats.arrays import MASK_KEY, split_mask
from exporters.formats.specs import ArraySpec, Nest, PolicySpec, as_plain_nest, named_leaves, pack
from exporters.runtime.acting import Run
from exporters.runtime.interface import (
    ACTION_SIGNATURE,
    Arrays,
    Model,
    input_specs,
    output_specs,
    savable_names,
)
from exporters.tf_agents.time_steps import FIRST, MIDDLE, TimeStep, Trajectory

Specs = Mapping[str, Nest]  # The contents of a spec file.


def legacy_spec(specs: Specs) -> PolicySpec:
    """Returns what `act` takes and gives. An observation's `action_mask` entry is the mask."""
    data = specs["collect_data_spec"]
    observation, mask = split_mask(as_plain_nest(data.observation))
    if isinstance(mask, ArraySpec) and len(mask.shape) == 1:
        mask = ArraySpec(mask.shape, bool)
    else:
        observation, mask = as_plain_nest(data.observation), ()
    return PolicySpec(
        observation, as_plain_nest(data.action), mask, as_plain_nest(specs["policy_state_spec"])
    )


def specs_from_signature(model: Model) -> Specs:
    """Rebuilds a spec file, less its bounds, from keys that are paths. A server has no more."""
    signature = model.layouts[ACTION_SIGNATURE]
    inputs, outputs = _nest_of(signature.inputs), _nest_of(signature.outputs)
    if not isinstance(inputs, tuple) or "observation" not in inputs[0]:
        raise ValueError(
            "The served policy does not say what its inputs are. Save it with "
            "`use_nest_path_signatures=True`, and without `input_fn_and_spec`."
        )
    step, state = inputs[0], inputs[1] if len(inputs) > 1 else ()
    data = Trajectory(**step, action=outputs["action"], policy_info=(), next_step_type=())
    return {"collect_data_spec": data, "policy_state_spec": state}


def legacy_run(model: Model, spec: PolicySpec, specs: Specs) -> Run:
    """Returns a function of `spec`'s named inputs. It acts in the one way that was saved."""
    signature, data = model.layouts[ACTION_SIGNATURE], specs["collect_data_spec"]
    state = spec.state
    by_path = "0/step_type" in signature.inputs
    # The order of the time step's fields decides which of two like names was changed.
    step = {field: as_plain_nest(getattr(data, field)) for field in TimeStep._fields}
    inputs = [leaf for field in step for leaf in named_leaves(step[field], f"0/{field}")]
    inputs += named_leaves(as_plain_nest(specs["policy_state_spec"]), "1")
    keys = [path if by_path else str(leaf.name) for path, leaf in inputs]
    keys = keys if set(keys) == set(signature.inputs) else savable_names(keys)
    if set(keys) != set(signature.inputs):
        raise ValueError(
            f"The policy takes {sorted(signature.inputs)}, and not a time step. It was saved with "
            "`input_fn_and_spec`, so call its signature yourself."
        )
    results = dataclasses.replace(
        spec,
        action=as_plain_nest(data.action),
        state=as_plain_nest(specs["policy_state_spec"]),
    )
    output_keys = {
        path: path if by_path else str(leaf.name) for path, leaf in output_specs(results)
    }
    names = [name for name, _ in input_specs(spec)]

    def run(arrays: Arrays, greedy: bool) -> Arrays:
        observation, memory, mask = pack(
            (spec.observation, state, spec.action_mask), map(arrays.get, names)
        )
        if spec.action_mask:
            rest = observation if isinstance(observation, Mapping) else {"observation": observation}
            observation = {**rest, MASK_KEY: mask}
        rows = len(arrays[names[0]])
        # Zeros start an episode here, and the policy then puts its own first state in their place.
        goes_on = np.zeros(rows, bool)
        for leaf in _leaves(memory):
            goes_on |= leaf.reshape(rows, -1).any(axis=1)
        values = [
            np.where(goes_on, MIDDLE, FIRST),
            *(np.zeros((rows, *leaf.shape)) for leaf in _leaves(step["reward"])),
            *(np.ones((rows, *leaf.shape)) for leaf in _leaves(step["discount"])),
            *_leaves((observation, memory)),
        ]
        feeds = {
            key: value.astype(leaf.dtype)
            for key, value, (_, leaf) in zip(keys, values, inputs, strict=True)
        }
        outputs = model.call(ACTION_SIGNATURE, feeds)
        return {name: outputs[key] for name, key in output_keys.items()}

    return run


def _leaves(nest: Nest) -> list[Nest]:
    return [leaf for _, leaf in named_leaves(nest, "")]


def _nest_of(tensors: Mapping[str, Nest]) -> Nest:
    if "" in tensors:
        return ArraySpec(tensors[""].shape[1:], tensors[""].dtype)
    groups: dict[str, dict[str, Nest]] = {}
    for path, tensor in tensors.items():
        head, _, rest = path.partition("/")
        groups.setdefault(head, {})[rest] = tensor
    children = {head: _nest_of(group) for head, group in groups.items()}
    if not all(head.isdecimal() for head in children):
        return children
    # An empty part of a sequence leaves a gap.
    return tuple(children.get(str(index), ()) for index in range(max(map(int, children)) + 1))
