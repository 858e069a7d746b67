"""Training in named phases, as for a curriculum."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from agents_tk.algorithms.agent import Agent
from agents_tk.core.callback import FitCallback
from agents_tk.core.rules import COUNT
from agents_tk.core.types import Logs


class Phase(NamedTuple):
    """A stretch of training.

    Attributes:
        name: What it is announced as.
        steps: Its length in env steps.
        hook: Is called with the agent as the phase begins, and again if a run resumes inside it.
    """

    name: str
    steps: int
    hook: Callable[[Agent], object] | None = None


class Phases(FitCallback):
    """Runs phases in turn from the start of `fit`, and stops training after the last.

    Each begins with the first iteration that starts inside it. Its index is logged as `phase`.
    """

    def __init__(self, phases: Sequence[Phase]) -> None:
        super().__init__()
        if not phases or not all(isinstance(phase, Phase) for phase in phases):
            raise ValueError(f"`phases` must be a list of `Phase`s. Received: {phases!r}")
        for phase in phases:
            if not (phase.hook is None or callable(phase.hook)):
                raise TypeError(f"The hook of {phase.name!r} must be a function of the agent.")
        self._phases = list(phases)
        self._ends = list(itertools.accumulate(COUNT.check("steps", x.steps) for x in phases))
        self._index = -1

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._index = -1

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        index = bisect.bisect_right(self._ends, self.model.trainer.done)
        if index == len(self._phases):
            self.model.stop_training = True
        elif index != self._index:
            self._index, (name, _, hook) = index, self._phases[index]
            if self.params["verbose"]:
                print(f"Phase {index + 1}/{len(self._phases)}: {name}")
            if hook:
                hook(self.model)
                self.model.follow_changes()

    def steps_until_due(self, env_steps: int) -> float:
        return self._ends[self._index] - self.model.trainer.done

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        logs["phase"] = self._index

    on_epoch_end = on_train_batch_end
