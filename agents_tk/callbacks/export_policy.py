"""Exporting during training."""

import contextlib
import math
import os
import warnings
from pathlib import Path
from typing import Any

from agents_tk.rules import MODE, OPTIONAL_COUNT
from agents_tk.training.hooks import FitCallback, monitored, until_multiple
from agents_tk.types import Logs
from exporters import versions
from exporters.manifest import read_manifest
from exporters.staging import local_folder


class ExportPolicy(FitCallback):
    """Exports the policy as new versions under `base`, and removes its own old ones.

    Its own are those that a callback with this `every_steps` and `monitor` has exported from an
    agent with this seed. So the best is remembered across restarts.

    Args:
        base: The base folder, which a server may be polling.
        every_steps: Exports each time that this many env steps have passed, and when training
            ends. None exports after each epoch.
        monitor: A key of the logs, such as `"val_episode_return"`. With one, a version is exported
            only after an epoch that sets a new best.
        mode: Whether the best is the `"max"` or the `"min"`.
        keep: How many of its newest versions stay. None keeps all.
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
        self._every_steps = OPTIONAL_COUNT.check("every_steps", every_steps)
        self._keep = OPTIONAL_COUNT.check("keep", keep)
        self._sign = 1 if MODE.check("mode", mode) == "max" else -1
        self._exported_at = 0

    def on_train_begin(self, logs: Logs | None = None) -> None:
        # A policy that cannot be exported should fail now, and not after the first epoch.
        versions.require_base(self._base)
        self.model._make_saver()
        self._exported_at = -1

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if self._exported_at < 0:  # By now any checkpoint has been restored.
            self._exported_at = int(self.model.env_steps.numpy())

    def steps_until_due(self, env_steps: int) -> float:
        return until_multiple(env_steps, self._every_steps)

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        period = self._every_steps
        if period and logs["env_steps"] // period > self._exported_at // period:
            self._export(logs)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self._monitor is None:
            if not self._every_steps:
                self._export(logs)
            return
        scores = [self._sign * manifest[self._monitor] for manifest in self._own().values()]
        if self._sign * monitored(self._monitor, logs) > max(scores, default=-math.inf):
            self._export(logs)

    def on_train_end(self, logs: Logs) -> None:
        if self._every_steps and logs and logs["env_steps"] > self._exported_at:
            self._export(logs)

    def _export(self, logs: Logs) -> None:
        if not (math.isfinite(logs["loss"]) and self.model.replicas.is_chief):
            return
        self._exported_at = logs["env_steps"]
        notes: Logs = {self._monitor: float(logs[self._monitor])} if self._monitor else {}
        try:
            self.model._export(self._base, notes | self._mark())
            if self._keep:
                versions.remove(self._base, list(self._own())[: -self._keep])
        except (OSError, ValueError) as error:
            # A full disk or a failed check should cost a version, and not the run.
            warnings.warn(f"Exporting to '{self._base}' has failed: {error}", stacklevel=2)

    def _mark(self) -> dict[str, Any]:
        arguments = f"every_steps={self._every_steps}, monitor={self._monitor!r}"
        return {"exported_by": f"ExportPolicy({arguments})", "seed": self.model.seed}

    def _own(self) -> dict[Path, dict[str, Any]]:
        manifests = {}
        for version in versions.numbered(self._base).values():
            with contextlib.suppress(OSError, ValueError):
                manifests[version] = read_manifest(version)
        return {path: x for path, x in manifests.items() if self._mark().items() <= x.items()}
