"""How a call of `fit` is cut into epochs, and what each has logged so far."""

import dataclasses
import itertools
import math
import warnings

from agents_tk.core.types import Logs

DEFAULT_EPOCHS = 10


def plan_epochs(steps: int, steps_per_iteration: int, epochs: int | None) -> list[int]:
    """Shares whole iterations among the epochs. Returns the step at which each epoch ends."""
    iterations = math.ceil(steps / steps_per_iteration)
    count = DEFAULT_EPOCHS if epochs is None else epochs
    if epochs is not None and count > iterations:
        warnings.warn(
            f"`steps` makes only {iterations} iteration(s), so there will be that many epochs, "
            f"not {epochs}. Raise `steps`, or lower `num_envs` or `rollout_length`.",
            stacklevel=4,
        )
    count = min(count, iterations)
    shares = (iterations // count + (epoch < iterations % count) for epoch in range(count))
    return [end * steps_per_iteration for end in itertools.accumulate(shares)]


@dataclasses.dataclass
class UpdateLogs:
    """The learner's figures. An epoch with no update yet shows those of the last that had any.

    Before the first update there are none.
    """

    mean: Logs = dataclasses.field(default_factory=dict)
    last: Logs = dataclasses.field(default_factory=dict)
    sums: Logs = dataclasses.field(default_factory=dict)
    updates: int = 0

    def begin_epoch(self) -> None:
        """Starts new means."""
        self.sums, self.updates = {}, 0

    def add(self, updates: int, sums: Logs, last: Logs) -> None:
        """Takes in an execution's updates, their summed logs, and those of its last iteration."""
        if updates:
            self.updates += updates
            self.sums = {name: self.sums.get(name, 0.0) + sums[name] for name in sums}
            self.mean = {name: total / self.updates for name, total in self.sums.items()}
            self.last = {name: last[name] for name in sums}
