"""Exporting during training."""

import contextlib
import math
import os
import warnings
from pathlib import Path

import keras

from agents_tk.rules import Rule, suggestion
from agents_tk.types import Logs
from exporters import versions
from exporters.manifest import read_manifest
from exporters.staging import local_folder

_OPTIONAL_COUNT = Rule(int, at_least=1, optional=True)
_MARK = "exported_by"


class ExportPolicy(keras.callbacks.Callback):
    """Exports the policy as new versions under `base`, and removes its own old ones.

    Args:
        base: The base folder, which a server may be polling.
        every_steps: Exports each time that this many env steps have passed, and when training
            ends. None exports after each epoch.
        monitor: A key of the logs, such as `"val_episode_return"`. With one, a version is exported
            only after an epoch that sets a new best.
        mode: Whether the best is the `"max"` or the `"min"`.
        keep: How many of the newest versions stay. None keeps all. A version that was exported in
            any other way is never removed.
    """

    def __init__(
        self,
        base: str | os.PathLike[str],
        *,
        every_steps: int | None = None,
        monitor: str | None = None,
        mode: str = "max",
        keep: int | None = 5,
    ) -> None:
        super().__init__()
        if every_steps is not None and monitor is not None:
            raise ValueError("Give `every_steps` or `monitor`. For both, use two base folders.")
        self._base, self._monitor = local_folder(base), monitor
        self._every_steps = _OPTIONAL_COUNT.check("every_steps", every_steps)
        self._keep = _OPTIONAL_COUNT.check("keep", keep)
        self._sign = 1 if Rule(str, choices=("max", "min")).check("mode", mode) == "max" else -1
        self._best = -math.inf
        self._exported_at = 0

    def on_train_begin(self, logs: Logs | None = None) -> None:
        # A policy that cannot be exported should fail now, and not after the first epoch.
        versions.require_base(self._base)
        self.model._make_saver()
        self._exported_at = int(self.model.env_steps.numpy())

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        period = self._every_steps
        if period and logs["env_steps"] // period > self._exported_at // period:
            self._export(logs)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self._monitor is None:
            if not self._every_steps:
                self._export(logs)
        elif self._monitor not in logs:
            needs = " Give `fit` a `validation_env`." if self._monitor.startswith("val_") else ""
            raise ValueError(
                f"`monitor` is {self._monitor!r}, which is not among the logs, {list(logs)}."
                f"{needs or suggestion(self._monitor, logs)}"
            )
        elif (score := self._sign * logs[self._monitor]) > self._best and self._export(logs):
            self._best = score

    def on_train_end(self, logs: Logs) -> None:
        if self._every_steps and logs and logs["env_steps"] > self._exported_at:
            self._export(logs)

    def _export(self, logs: Logs) -> bool:
        if not math.isfinite(logs["loss"]):
            return False
        self._exported_at = logs["env_steps"]
        notes: Logs = {self._monitor: float(logs[self._monitor])} if self._monitor else {}
        try:
            self.model._export(self._base, notes | {_MARK: ExportPolicy.__name__})
            if self._keep:
                own = list(filter(_is_own, versions.numbered(self._base).values()))
                versions.remove(self._base, own[: -self._keep])
        except OSError as error:
            # A full disk should cost a version, and not the run.
            warnings.warn(f"Exporting to '{self._base}' has failed: {error}", stacklevel=2)
            return False
        return True


def _is_own(version: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return read_manifest(version).get(_MARK) == ExportPolicy.__name__
    return False
