"""Finding which of an env's wrappers change observations or actions."""

import contextlib
import re
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from agents_tk.envs.affine_wrappers import recognize, single_form, space_of
from agents_tk.envs.unwrapping import peel
from agents_tk.envs.wrapper_trials import changed_parts
from agents_tk.specs import EnvSpec
from exporters.specs import named_leaves
from exporters.wrapper_stack import ACTION, OBSERVATION, Wrapper, WrapperStack

_CHANGERS = {
    OBSERVATION: (
        gymnasium.ObservationWrapper,
        gymnasium.vector.VectorObservationWrapper,
        wrappers.MaxAndSkipObservation,
    ),
    ACTION: (gymnasium.ActionWrapper, gymnasium.vector.VectorActionWrapper),
}
_RESHAPERS = wrappers.FlattenObservation, wrappers.ReshapeObservation
_HARMLESS = [
    "Autoreset",
    "ClipReward",
    "HumanRendering",
    "NormalizeReward",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
    "TransformReward",
]


def survey(env: Any) -> WrapperStack:
    """Describes an env's wrappers. Of a vector env's members, the first stands for all."""
    layers, bare = peel(env)
    outer = [wrapper for layer in reversed(layers) for wrapper in _describe(layer)]
    inner, raw = WrapperStack(), None
    if isinstance(bare, SyncVectorEnv):
        inner, raw = survey(bare.envs[0]), _raw_space(bare.envs[0])
    elif isinstance(bare, AsyncVectorEnv):
        inner, raw = _survey_workers(bare)
    if not (found := (*inner.wrappers, *outer)):
        return WrapperStack()
    raw = _raw_space(env) if raw is None else raw
    return WrapperStack(found, _fits(raw, space_of(env, OBSERVATION)))


def _raw_space(env: Any) -> gymnasium.Space:
    return space_of(peel(env)[1], OBSERVATION)


def _survey_workers(env: AsyncVectorEnv) -> tuple[WrapperStack, gymnasium.Space | None]:
    """A worker can give only names, as in "<ClipAction<TimeLimit<PendulumEnv<Pendulum-v1>>>>"."""
    text = env.call("__str__")[0]
    names = re.findall(r"<(\w+)(?=<)", text)[: None if " instance>" in text else -1]
    if not (names := [name for name in reversed(names) if name not in _HARMLESS]):
        return WrapperStack(), None
    try:
        member = env.env_fns[0]()
    except Exception:  # The worker's own may hold a port or a lock. Then any might change anything.
        return WrapperStack(tuple(Wrapper(x, OBSERVATION, sees_both=True) for x in names)), None
    with contextlib.closing(member):
        return survey(member), _raw_space(member)


def _describe(layer: Any) -> list[Wrapper]:
    if affine := recognize(layer):
        return [affine]
    kind = type(single_form(layer))
    parts = {part for part in _CHANGERS if space_of(layer, part) != space_of(layer.env, part)}
    if kind not in _RESHAPERS:  # These do nothing if the space stays as it is.
        parts |= {part for part, kinds in _CHANGERS.items() if isinstance(layer, kinds)}
    is_users = not kind.__module__.startswith(("gymnasium.", "agents_tk."))
    if is_users and not parts:
        parts = changed_parts(layer)
    sees_both = is_users and not kind.step.__module__.startswith("gymnasium.")
    return [Wrapper(kind.__name__, x, sees_both=sees_both) for x in _CHANGERS if x in parts]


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
