"""What single and vector Gymnasium envs share: their API, and reading their values."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agents_tk.envs.batch import EnvBatch, blaming
from agents_tk.types import TimeStep
from exporters.arrays import MASK_KEY, RowError, join_mask, split_mask
from exporters.specs import leaves_like

OLD_API = "This is old Gym's API: update the method, or wrap the env with the `shimmy` package."


def probe(env: Any) -> tuple[Any, Mapping[str, Any]]:
    """Resets an env once, and refuses one with old Gym's `reset`."""
    parameters = inspect.signature(env.unwrapped.reset).parameters.values()
    if not any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters):
        raise ValueError(f"The env's `reset` must take `seed=None, options=None`. {OLD_API}")
    result = env.reset(seed=0)
    if isinstance(result, tuple) and isinstance(result[-1], list) and hasattr(env, "num_envs"):
        raise ValueError("A vector env's info must be a dict. Remove the DictInfoToList wrapper.")
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise ValueError(f"The env's `reset` must return `(observation, info)`. {OLD_API}")
    return result


def require_five_values(results: Sequence[Any]) -> None:
    """Refuses the result of old Gym's `step`, from any of the envs."""
    for index, result in enumerate(results):
        if not isinstance(result, tuple) or len(result) != 5:
            found = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
            raise RowError(
                "`step` must return `(observation, reward, terminated, truncated, info)`, not "
                f"{found}. {OLD_API} `done` becomes `terminated`, and a time limit `truncated`.",
                index,
            )


class GymnasiumBatch(EnvBatch):
    """A batch that can read observations and masks one env at a time."""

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
                    rows.append(leaves_like(structure, split_mask(observation)[0], "observation"))
            columns = list(zip(*rows, strict=True))
        return self._time_step(columns, self._flat_masks(masks, ended), first, ended)

    def _flat_masks(self, masks: Sequence[Any], ended: np.ndarray) -> list[np.ndarray]:
        flat = list(masks)
        for index, mask in enumerate(masks):
            if mask is None and not ended[index]:
                raise RowError(f"`{MASK_KEY}` is missing. Report it in every step.", index)
            if mask is None:
                flat[index] = np.ones(self.spec.action_mask.shape, bool)
            elif not (isinstance(mask, np.ndarray) and mask.ndim == 1):
                with blaming(index):
                    flat[index] = join_mask(mask, self.spec.action, ())
        return flat
