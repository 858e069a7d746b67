"""Finding which of an env's wrappers change observations or actions."""

from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from agents_tk.core.specs import EnvSpec
from agents_tk.envs.batches import subprocesses
from agents_tk.envs.tensor_env import TensorEnv
from agents_tk.envs.wrapping.affine_wrappers import recognize, single_form, space_of
from agents_tk.envs.wrapping.unwrapping import peel
from agents_tk.envs.wrapping.wrapper_trace import changed_parts
from agents_tk.envs.wrapping.wrapper_watch import parts_in_doubt
from exporters.formats.specs import named_leaves
from exporters.formats.wrapper_stack import ACTION, OBSERVATION, Verdict, Wrapper, WrapperStack

_CHANGERS = {
    OBSERVATION: (
        gymnasium.ObservationWrapper,
        gymnasium.vector.VectorObservationWrapper,
        wrappers.MaxAndSkipObservation,
    ),
    ACTION: (gymnasium.ActionWrapper, gymnasium.vector.VectorActionWrapper),
}
_RESHAPERS = wrappers.FlattenObservation, wrappers.ReshapeObservation


def survey(env: Any) -> WrapperStack:
    """Describes an env's wrappers."""
    layers, bare = peel(env)
    outer = [wrapper for layer in reversed(layers) for wrapper in _describe(layer)]
    inner, raw = WrapperStack(), None
    if isinstance(bare, SyncVectorEnv):
        inner, raw = _of_members(list(map(_survey_member, _one_of_each(bare.envs))))
    elif isinstance(bare, AsyncVectorEnv) and subprocesses.has_wrappers_of_note(bare):
        inner, raw = _of_members(subprocesses.visit(bare, _survey_member))
    if not (found := (*inner.wrappers, *outer)):
        return WrapperStack()
    raw = _raw_space(env) if raw is None else raw
    return WrapperStack(found, _fits(raw, space_of(env, OBSERVATION)))


def _raw_space(env: Any) -> gymnasium.Space:
    return space_of(peel(env)[1], OBSERVATION)


def _one_of_each(members: list[Any]) -> list[Any]:
    kinds: dict[tuple[type, ...], Any] = {}
    for member in members:
        kinds.setdefault(tuple(map(type, peel(member)[0])), member)
    return list(kinds.values())


def _of_members(
    surveys: list[tuple[WrapperStack, gymnasium.Space]],
) -> tuple[WrapperStack, gymnasium.Space]:
    """The first member's wrappers, and any others. An export cannot hold what only some have."""
    first, raw = surveys[0]
    found = {(x.name, x.part): x for stack, _ in surveys[1:] for x in stack.wrappers}
    known = {(x.name, x.part) for x in first.wrappers}
    others = [
        Wrapper(x.name, x.part, sees_both=x.sees_both, verdict=x.verdict)
        for key, x in found.items()
        if key not in known
    ]
    return WrapperStack((*first.wrappers, *others)), raw


def _survey_member(env: Any) -> tuple[WrapperStack, gymnasium.Space]:
    return survey(env), _raw_space(env)


def _describe(layer: Any) -> list[Wrapper]:
    if affine := recognize(layer):
        return [affine]
    kind = type(single_form(layer))
    parts = {part for part in _CHANGERS if space_of(layer, part) != space_of(layer.env, part)}
    if kind not in _RESHAPERS:  # These do nothing if the space stays as it is.
        parts |= {part for part, kinds in _CHANGERS.items() if isinstance(layer, kinds)}
    is_users = not kind.__module__.startswith(("gymnasium.", "agents_tk."))
    sees_both = is_users and not kind.step.__module__.startswith("gymnasium.")
    verdicts: dict[str, Verdict | None] = dict.fromkeys(parts)
    if not isinstance(layer, TensorEnv):
        verdicts |= dict.fromkeys(parts_in_doubt(type(layer)) - parts, "unwatched")
    elif is_users:
        verdicts |= dict.fromkeys(changed_parts(layer))
    return [
        Wrapper(kind.__name__, part, sees_both=sees_both, verdict=verdicts[part])
        for part in _CHANGERS
        if part in verdicts
    ]


def _fits(raw: gymnasium.Space, wrapped: gymnasium.Space) -> bool:
    """Whether a policy for `wrapped` would take a `raw` observation, as one or as a batch."""
    try:
        theirs, ours = (
            dict(named_leaves(EnvSpec.from_spaces(x, gymnasium.spaces.Discrete(2)).observation, ""))
            for x in (raw, wrapped)
        )
    except ValueError:
        return False
    return theirs.keys() == ours.keys() and all(
        leaf.shape in (theirs[name].shape, theirs[name].shape[1:]) for name, leaf in ours.items()
    )
