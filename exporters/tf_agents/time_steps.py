"""TF-Agents' view of a policy: its named tuples, and their specs. Free of TensorFlow."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from exporters.formats.arrays import MASK_KEY
from exporters.formats.specs import ArraySpec, Nest, PolicySpec, named_leaves, pack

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


def _named(nest: Nest, whole: str) -> Nest:
    """Names each unnamed leaf by its path within the nest, and a bare leaf as the whole."""
    leaves = [
        dataclasses.replace(leaf, name=leaf.name or path[1:].replace("/", "_") or whole)
        for path, leaf in named_leaves(nest, "")
    ]
    return pack(nest, leaves)
