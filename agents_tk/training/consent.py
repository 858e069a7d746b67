"""What a user has allowed of an export, and telling them early if that will not be enough."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

from agents_tk.training.trainer import Trainer
from exporters.formats.wrapper_stack import WrapperStack
from exporters.saving import compatibility


class Consent(NamedTuple):
    """The options of `Agent.export`, which documents them."""

    allow_changes: bool = False
    wrappers_applied: bool = False
    stage: bool = False

    def require_exportable(self, trainer: Trainer, base: Path) -> None:
        """Raises if the policy that an agent is about to train could not go into `base`."""
        spec, wrappers = trainer.learner.policy.spec, trainer.wrappers
        if not self.wrappers_applied and (obstacle := wrappers.obstacle()):
            raise ValueError(
                f"Training has not begun, since its export would be refused. {obstacle}"
            )
        if not self.allow_changes:
            compatibility.require_same_spec(base, spec, wrappers)


class ExportNotice:
    """For one call of `fit`, which is expected to leave the policy with `wrappers`.

    A callback that exports has a `consent`. It knows what the user has allowed, and its
    `require_exportable` keeps training from beginning.
    """

    def __init__(self, trainer: Trainer, wrappers: WrapperStack, listeners: list[Any]) -> None:
        self._trainer, self._told, self._is_first = trainer, wrappers.changes(), True
        self._exporters = [listener for listener in listeners if hasattr(listener, "consent")]
        if not self._exporters:
            _warn(wrappers)

    def review(self) -> None:
        """Call this between a rollout and its update. A user's wrapper shows itself only in use."""
        is_first, self._is_first = self._is_first, False
        wrappers = self._trainer.learner.policy.wrappers
        if wrappers.changes() <= self._told:
            return
        self._told, self._trainer.wrappers = wrappers.changes(), wrappers
        if is_first and self._exporters:
            for listener in self._exporters:
                listener.require_exportable()
        # Later on, an error would cost the training so far, which can still be exported by consent.
        elif not (self._exporters and all(x.consent.wrappers_applied for x in self._exporters)):
            _warn(wrappers)


def _warn(wrappers: WrapperStack) -> None:
    if obstacle := wrappers.obstacle():
        warnings.warn(f"This agent's `export` will be refused. {obstacle}", stacklevel=5)
