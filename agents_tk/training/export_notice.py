"""Telling the user, as soon as it is known, that the env's wrappers will bar an export."""

import warnings
from typing import Any

from agents_tk.training.trainer import Trainer
from exporters.formats.wrapper_stack import WrapperStack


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
