"""Gymnasium vector envs, in each of their three autoreset modes."""

import contextlib
import multiprocessing.connection
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate

from agents_tk.envs import gymnasium_batch
from agents_tk.envs.batch import FLAG_SPEC, REWARD_SPEC, blaming, stack
from agents_tk.envs.gymnasium_batch import GymnasiumBatch
from agents_tk.envs.masks import (
    MASK_METHOD,
    find_mask,
    read_masks,
    refuse_late_mask,
    spec_with_mask,
)
from agents_tk.envs.unwrapping import unwrap
from agents_tk.specs import EnvSpec
from agents_tk.types import Nest, Outcome, TimeStep
from exporters.arrays import MASK_KEY, split_mask
from exporters.specs import leaves_like

# In a step's info, flags the envs whose actions were ignored because they have no episode.
IDLE_KEY = "agents_tk/idle"


def read_spec(env: VectorEnv) -> EnvSpec:
    """Returns the spec of one env, resetting them all once to learn whether they have masks."""
    if getattr(env.unwrapped, "is_async", False):
        raise ValueError(
            "This EnvPool answers for only some of its envs in each step. "
            "Make it without `batch_size`."
        )
    with _naming_workers(env, step=0):
        observation, info = gymnasium_batch.probe(env)
        mask = _masks(env, observation, info, _mask_method(env))[0]
    return spec_with_mask(env.single_observation_space, env.single_action_space, mask)


class VectorBatch(GymnasiumBatch):
    """Gives every autoreset mode the same meaning, with filler rows marked invalid."""

    def __init__(self, env: VectorEnv, spec: EnvSpec) -> None:
        super().__init__(spec, env.num_envs)
        self._env = env
        # In Gymnasium 1.2, vector envs of one class share their metadata, so it may be wrong.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._mask_method = _mask_method(env)
        self._none = np.zeros(self.num_envs, bool)
        self._resetting = self._none

    def _reset(self, seed: int) -> TimeStep:
        self._resetting = self._none
        with _naming_workers(self._env, self._steps):
            observation, info = self._env.reset(seed=seed)
        return self._read(observation, self._masks(observation, info), ~self._none, self._none)

    def _step(self, action: Nest) -> Outcome:
        with _naming_workers(self._env, self._steps):
            result = self._env.step(action)
        gymnasium_batch.require_five_values([result])
        observation, reward, terminated, truncated, info = result
        idle = info.get(IDLE_KEY, self._none)
        valid = ~(self._resetting | idle)
        reward = stack(REWARD_SPEC, reward, "reward") * valid
        terminated = stack(FLAG_SPEC, terminated, "terminated") & valid
        truncated = stack(FLAG_SPEC, truncated, "truncated") & valid
        ended = terminated | truncated
        masks = self._masks(observation, info)

        if self._mode is AutoresetMode.NEXT_STEP:
            # The step after an episode's end ignores its action, and gives the reset observation.
            following_step = self._read(observation, masks, self._resetting, ended)
            next_step = following_step._replace(first=self._none)
            self._resetting = ended
        elif not ended.any():
            next_step = following_step = self._read(observation, masks, idle, self._none)
        elif self._mode is AutoresetMode.SAME_STEP:
            following_step = self._read(observation, masks, ended | idle, self._none)
            next_step = self._read_final(observation, masks, info, ended)
        else:
            next_step = self._read(observation, masks, self._none, ended)
            with _naming_workers(self._env, self._steps):
                observation, info = self._env.reset(options={"reset_mask": ended.copy()})
            fresh = self._masks(observation, info)
            masks = [fresh[index] if ended[index] else mask for index, mask in enumerate(masks)]
            following_step = self._read(observation, masks, ended, self._none)
        return Outcome(reward, terminated, truncated, next_step, valid, following_step)

    def _masks(self, observation: Any, info: Any) -> list[Any]:
        if not self.spec.action_mask:
            refuse_late_mask(info, 0)
            return []
        return _masks(self._env, observation, info, self._mask_method)

    def _read(
        self, observation: Any, masks: list[Any], first: np.ndarray, ended: np.ndarray
    ) -> TimeStep:
        with blaming(0):
            columns = leaves_like(self.spec.observation, split_mask(observation)[0], "observation")
        return self._time_step(columns, self._flat_masks(masks, ended), first, ended)

    def _read_final(
        self, observation: Any, masks: list[Any], info: Any, ended: np.ndarray
    ) -> TimeStep:
        """Puts the true last observation in the place of each reset one."""
        if "final_obs" not in info:
            raise ValueError(
                "The vector env resets in the same step, so it must report each episode's last "
                'observation in `info["final_obs"]`.'
            )
        rows = list(iterate(self._env.observation_space, observation))
        masks = list(masks)
        for index in np.flatnonzero(ended).tolist():
            rows[index] = info["final_obs"][index]
            if masks:
                final_info = {MASK_KEY: _row(info.get("final_info", {}), MASK_KEY, index)}
                masks[index] = find_mask(rows[index], final_info, None)
        return self._read_rows(rows, masks, self._none, ended)


def _mask_method(env: Any) -> Callable[[], Any] | None:
    """Returns a function that asks the vector env, or else each env in it, for masks."""
    holders = [e for e in unwrap(env) if isinstance(e, VectorEnv) and hasattr(e, MASK_METHOD)]
    if holders:
        return lambda: read_masks(getattr(holders[0], MASK_METHOD))
    inner = env.unwrapped
    # Asking a worker for a missing attribute would kill it.
    if hasattr(inner, "call") and all(inner.call("has_wrapper_attr", MASK_METHOD)):
        return lambda: inner.call(MASK_METHOD)
    return None


def _masks(env: Any, observation: Any, info: Any, method: Callable[[], Any] | None) -> list[Any]:
    """Returns each env's mask, or None in its place."""
    embedded = split_mask(observation)[1]
    if embedded is not None:
        return list(iterate(env.observation_space[MASK_KEY], embedded))
    if MASK_KEY in info or method is None:
        return [_row(info, MASK_KEY, index) for index in range(env.num_envs)]
    return list(method())


def _row(info: Mapping[str, Any], key: str, index: int) -> Any:
    """Reads one env's entry of a vector info, where `_key` flags the envs that set `key`."""
    if key not in info or (f"_{key}" in info and not info[f"_{key}"][index]):
        return None
    value = info[key]
    if isinstance(value, Mapping):
        return {name: _row(value, name, index) for name in value if not name.startswith("_")}
    return value[index]


@contextlib.contextmanager
def _naming_workers(env: VectorEnv, step: int) -> Iterator[None]:
    """Says which subprocess failed and how, and stops the others, as the env is now broken."""
    try:
        yield
    except Exception as error:
        inner = env.unwrapped
        if not isinstance(inner, AsyncVectorEnv) or inner.closed:
            error.add_note(f"Raised by the vector env in step {step}.")
            raise
        raised = [index for index, pipe in enumerate(inner.parent_pipes) if pipe is None]
        lost = not raised and isinstance(error, EOFError | ConnectionError)
        exits = _exit_codes(inner) if lost else {}
        if raised or lost:
            _stop_workers(inner)
        if exits:
            causes = [f"env {index} exited with code {code}" for index, code in exits.items()]
            raise RuntimeError(f"In step {step}, the process of {' and '.join(causes)}.") from error
        culprit = f"env {', '.join(map(str, raised))}" if raised else "the vector env"
        error.add_note(f"Raised by {culprit} in step {step}.{_worker_traceback(error)}")
        raise


def _exit_codes(env: AsyncVectorEnv) -> dict[int, int]:
    # A pipe closes a moment before its process can be reaped.
    multiprocessing.connection.wait([process.sentinel for process in env.processes], timeout=5)
    for process in env.processes:
        process.join(0.05)
    return {i: p.exitcode for i, p in enumerate(env.processes) if p.exitcode is not None}


def _stop_workers(env: AsyncVectorEnv) -> None:
    # `env.close` would first wait for an answer from the dead worker.
    for process in env.processes:
        process.kill()
        process.join()
    env.closed = True


def _worker_traceback(error: Exception) -> str:
    """Gymnasium only logs a worker's traceback, but the frame that re-raised still holds it."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        trace = frame.f_locals.get("trace")
        if frame.f_code.co_name == "_raise_if_errors" and isinstance(trace, str):
            return f"\n{trace}"
    return ""
