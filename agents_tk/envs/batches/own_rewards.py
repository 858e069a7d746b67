"""The rewards that a Python env pays beneath its reward wrappers, which make up its return."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorRewardWrapper

from agents_tk.envs.batches import subprocesses
from agents_tk.envs.wrapping import taps
from agents_tk.envs.wrapping.unwrapping import peel
from agents_tk.envs.wrapping.wrapper_watch import parts_in_doubt
from exporters.formats.arrays import LARGEST_FLOAT

_RECORDERS = wrappers.RecordEpisodeStatistics, wrappers.vector.RecordEpisodeStatistics
REWARD_WRAPPERS = (
    gymnasium.RewardWrapper,
    VectorRewardWrapper,
    wrappers.NormalizeReward,
    wrappers.vector.NormalizeReward,
)
_MARKS = *_RECORDERS, *REWARD_WRAPPERS
# In the process of one of a vector env's members: its meter, and what keeps that going.
_LASTING: list[tuple["Meter", contextlib.ExitStack]] = []


class Meter:
    """Adds up what the envs inside some wrapped envs pay, during the steps of the wrapped ones.

    Args:
        envs: Single envs, or one vector env.
    """

    def __init__(self, envs: Sequence[Any]) -> None:
        self._envs = {id(env): env for env in envs}
        self._gains: dict[int, Any] = dict.fromkeys(self._envs, 0.0)
        self._paid: dict[int, Any] = {}
        self._stepping: set[int] = set()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Step the envs inside this."""
        with taps.Taps("step") as self._taps, taps.listening(self._hear):
            for env in self._envs.values():
                self._taps.add(type(env))
            yield

    def take(self, is_needed: bool = True) -> np.ndarray:
        """Returns what each env has paid since it was last asked. Unless needed, that may wait."""
        gains, self._gains = self._gains, dict.fromkeys(self._envs, 0.0)
        return np.array(list(gains.values()), np.float32).ravel()

    def _hear(self, env: Any, name: str, make_call: Callable[[], Any], _: Any) -> Any:
        key = id(env)
        if name != "step" or key in self._stepping or not (key in self._envs or key in self._paid):
            return make_call()
        self._stepping.add(key)
        try:
            if key in self._envs:
                return self._measure(env, make_call)
            result = make_call()
            self._paid[key] += _reward_in(result, env)
            return result
        finally:
            self._stepping.remove(key)

    def _measure(self, env: Any, make_call: Callable[[], Any]) -> Any:
        # Found in each step, since a wrapper may go on to another env.
        payers = _payers(peel(env)[0])
        for payer in payers:
            self._taps.add(type(payer))
        self._paid = dict.fromkeys(map(id, payers), 0.0)
        result = make_call()
        paid, self._paid = self._paid, {}
        # A wrapper that makes a number of a vector, or of an infinity, defines the reward.
        gain = _reward_in(result, env)
        for inner in reversed(paid.values()):
            if type(inner) is float:  # The usual case, in haste.
                gain = inner if abs(inner) < LARGEST_FLOAT else gain
            else:
                gain = np.where(np.abs(inner) < LARGEST_FLOAT, inner, gain)
        self._gains[id(env)] += gain
        return result


class _RemoteMeter(Meter):
    """Each member's process has a meter, which is asked only when that is needed."""

    def __init__(self, env: AsyncVectorEnv) -> None:
        self._env = env
        subprocesses.visit(env, _meter_here)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        yield

    def take(self, is_needed: bool = True) -> np.ndarray:
        if not is_needed:
            return np.zeros(self._env.num_envs, np.float32)
        return np.concatenate(subprocesses.visit(self._env, _take_here))


def meter_for_list(envs: Sequence[gymnasium.Env]) -> Meter | None:
    """Returns a meter, unless the envs' rewards are their own."""
    return Meter(envs) if any(_needs_meter(_kinds(env)) for env in envs) else None


def meter_for_vector(env: VectorEnv) -> Meter | None:
    """Likewise. The wrappers may lie around the vector env, or around each of its members."""
    outer, bare = _kinds(env), peel(env)[1]
    members: list[set[str]] = []
    if isinstance(bare, SyncVectorEnv):
        members = list(map(_kinds, bare.envs))
    elif isinstance(bare, AsyncVectorEnv):
        names = ["Reward", "RecordEpisodeStatistics"] if outer - {"recorder"} else ["Reward"]
        if subprocesses.has_wrappers_of_note(bare, *names):
            members = subprocesses.visit(bare, _kinds)
    inner = set().union(*members)
    if not _needs_meter(outer | inner):
        return None
    if "recorder" in inner or ("changer" in inner and "recorder" not in outer):
        return Meter(bare.envs) if isinstance(bare, SyncVectorEnv) else _RemoteMeter(bare)
    return Meter([env])


def _payers(layers: Sequence[Any]) -> list[Any]:
    """Lists the envs whose rewards may count, from the innermost.

    The innermost `RecordEpisodeStatistics` says what counts, so no wrapper inside it is undone.
    """
    marks = [x for x in reversed(layers) if isinstance(x, _MARKS)]
    start = next((i for i, x in enumerate(marks) if isinstance(x, _RECORDERS)), 0)
    return [layer.env for layer in marks[start:]]


def _kind(wrapper: Any) -> str:
    if isinstance(wrapper, _RECORDERS):
        return "recorder"
    if isinstance(wrapper, REWARD_WRAPPERS):
        return "changer"
    return "unknown" if parts_in_doubt(type(wrapper)) else ""


def _kinds(env: Any) -> set[str]:
    return {_kind(layer) for layer in peel(env)[0]} - {""}


def _needs_meter(kinds: set[str]) -> bool:
    return "changer" in kinds or kinds >= {"recorder", "unknown"}


def _reward_in(result: Any, env: Any) -> Any:
    """Returns a copy, which no wrapper can write into. NaN stands for what is no number."""
    try:
        if isinstance(env, VectorEnv):
            return np.array(result[1], float).reshape(env.num_envs)
        return np.asarray(result[1], float).item()
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return np.full(env.num_envs, np.nan) if isinstance(env, VectorEnv) else np.nan


def _meter_here(env: Any) -> None:
    if not _LASTING:
        _LASTING.append((meter := Meter([env]), stack := contextlib.ExitStack()))
        stack.enter_context(meter.listening())


def _take_here(_: Any) -> np.ndarray:
    return _LASTING[0][0].take()
