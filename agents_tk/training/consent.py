"""What a user has allowed of an export."""

from pathlib import Path
from typing import NamedTuple

from agents_tk.training.trainer import Trainer
from exporters.saving import compatibility


class Consent(NamedTuple):
    """The options of `Agent.export`, which documents them."""

    allow_changes: bool = False
    wrappers_applied: bool = False

    def require_exportable(self, trainer: Trainer, base: Path) -> None:
        """Raises if the policy that an agent is about to train could not go into `base`."""
        spec, wrappers = trainer.learner.policy.spec, trainer.wrappers
        if not self.wrappers_applied and (obstacle := wrappers.obstacle()):
            raise ValueError(
                f"Training has not begun, since its export would be refused. {obstacle}"
            )
        if not self.allow_changes:
            compatibility.require_same_spec(base, spec, wrappers)
