"""What single and vector Gymnasium envs share: their API, and reading their values."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from agents_tk.core.specs import EnvSpec, require_match
from agents_tk.core.types import TimeStep
from agents_tk.envs.batches.batch import EnvBatch, blaming
from agents_tk.envs.batches.masks import refuse_late_mask
from agents_tk.envs.batches.own_rewards import Meter
from exporters.formats.arrays import MASK_KEY, RowError, join_mask, split_mask
from exporters.formats.specs import leaves_like

OLD_API = "This is old Gym's API: update the method, or wrap the env with the `shimmy` package."
_SEQUENCES = tuple, list


def require_new_api(env: Any) -> None:
    """Refuses an env without its spaces, or with old Gym's `reset`."""
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    for name in (f"{prefix}observation_space", f"{prefix}action_space"):
        if getattr(env, name, None) is None:
            raise ValueError(f"{type(env).__name__} must set `{name}` to a Gymnasium space.")
    parameters = inspect.signature(env.unwrapped.reset).parameters.values()
    if not any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters):
        raise ValueError(f"The env's `reset` must take `seed=None, options=None`. {OLD_API}")


def read_start(env: Any, result: Any) -> tuple[Any, Mapping[str, Any]]:
    """Returns the observation and the info that a `reset` has given, or refuses its result."""
    if isinstance(result, tuple | list) and len(result) == 2:
        if result[1] is None or isinstance(result[1], Mapping):
            return result[0], result[1] or {}
        if isinstance(result[1], list) and isinstance(env, VectorEnv):
            raise ValueError(
                "A vector env's info must be a dict. Remove the DictInfoToList wrapper."
            )
    raise ValueError(f"The env's `reset` must return `(observation, info)`. {OLD_API}")


def require_five_values(results: Sequence[Any]) -> None:
    """Refuses the result of old Gym's `step`, from any of the envs."""
    for index, result in enumerate(results):
        if not isinstance(result, _SEQUENCES) or len(result) != 5:
            is_sized = isinstance(result, _SEQUENCES)
            found = f"{len(result)} values" if is_sized else type(result).__name__
            fix = f" {OLD_API} `done` becomes `terminated`, and a time limit `truncated`."
            raise RowError(
                "`step` must return `(observation, reward, terminated, truncated, info)`, not "
                f"{found}.{fix if is_sized and len(result) == 4 else ''}",
                index,
            )


class GymnasiumBatch(EnvBatch):
    """A batch that can read observations and masks one env at a time.

    Its spec may be a policy's, and the envs unseen, so it makes all the checks of `read_spec`.
    """

    _meter: Meter | None = None
    _has_started = False

    def _require_spec(self, found: EnvSpec) -> None:
        """Is given the spec that the first reset shows. Only its mask was not known before."""
        require_match(dataclasses.replace(found, action_mask=self.spec.action_mask), found)
        self._has_started = True

    def _read_rows(
        self,
        observations: Sequence[Any],
        masks: Sequence[Any],
        first: np.ndarray,
        ended: np.ndarray,
    ) -> TimeStep:
        """Reads one raw observation and mask for each env. An ended episode needs no mask."""
        structure = self.spec.observation
        columns: Sequence[Any] = [observations]
        if isinstance(structure, dict | tuple):
            rows = []
            for index, observation in enumerate(observations):
                with blaming(index):
                    rows.append(self._columns(observation))
            columns = list(zip(*rows, strict=True))
        return self._time_step(columns, self._flat_masks(masks, ended), first, ended)

    def _columns(self, observation: Any) -> list[Any]:
        if not self.spec.action_mask and isinstance(observation, dict):
            refuse_late_mask(observation, 0)
        shown = split_mask(observation)[0]
        return leaves_like(self.spec.observation, shown, "observation", spare_keys=True)

    def _flat_masks(self, masks: Sequence[Any], ended: np.ndarray) -> list[np.ndarray]:
        flat = list(masks)
        for index, mask in enumerate(masks):
            if mask is None and not ended[index]:
                raise RowError(f"`{MASK_KEY}` is missing. Report it in every step.", index)
            if mask is None:
                flat[index] = np.ones(self.spec.action_mask.shape, bool)
            elif not (isinstance(mask, np.ndarray) and mask.ndim == 1 and mask.dtype != object):
                with blaming(index):
                    flat[index] = join_mask(mask, self.spec.action, ())
        return flat
