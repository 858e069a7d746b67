"""Running a sweep's trials, a few at a time, and recording how each ends."""

import math
import re
import sys
import time
from collections.abc import Callable, Sequence

from agents_tk.core import watchdog
from agents_tk.core.files import is_held, require_free
from agents_tk.runs import children
from agents_tk.runs.sweeps import results, search
from agents_tk.runs.sweeps.state import (
    COMPLETE,
    FAILED,
    PRUNED,
    UNFINISHED,
    Sweep,
    SweepFolder,
    Trial,
)
from agents_tk.runs.sweeps.trainer import DIVERGED, Trainer

# If this many fail alike before any scores, the cause is not among the swept settings.
_SAME_FAILURES = 3


class Runner:
    """Brings a sweep to its count of trials, in a folder that has been claimed."""

    def __init__(
        self, folder: SweepFolder, sweep: Sweep, flags: Sequence[str], say: Callable[[str], None]
    ) -> None:
        self._folder, self._sweep, self._flags, self._say = folder, sweep, flags, say
        self._waiting = [x for x in sweep.trials[: sweep.count] if x.state == UNFINISHED]
        self._running: dict[int, Trainer] = {}
        self._children: list[children.Child] = []
        self._errors: list[str] = []
        self._has_scored = self._is_exhausted = False

    def run(self, jobs: int) -> None:
        """Returns once all trials have ended. After a signal, each saves a checkpoint first."""
        self._wait_for_orphans()
        self._save()
        with children.supervised(self._children) as signals:
            while not signals:
                if len(self._running) < jobs and (trial := self._next()):
                    self._start(trial)
                    continue
                if not self._running:
                    return
                time.sleep(children.POLL_SECONDS)
                statuses = {number: child.poll() for number, child in self._running.items()}
                if any(statuses.values()):
                    # A signal to the whole group may reach a trial first, and is no failure.
                    time.sleep(watchdog.ECHO_SECONDS)
                for number, status in statuses.items():
                    if not signals:
                        self._follow(self._sweep.trials[number], status)
            self._say("Waiting for the trials to save. Press Ctrl-C again to quit without that.")

    def _wait_for_orphans(self) -> None:
        """The trials of a sweep that has just been killed may still be saving."""
        deadline = time.monotonic() + children.GRACE_SECONDS
        for trial in self._waiting:
            if is_held(root := self._folder.run(trial).root):
                self._say(f"Waiting for the process that trains in {root} to end")
            while is_held(root) and time.monotonic() < deadline:
                time.sleep(children.POLL_SECONDS)
            require_free(root)

    def _next(self) -> Trial | None:
        if self._waiting:
            return self._waiting.pop(0)
        trials = self._sweep.trials
        if len(trials) >= self._sweep.count or self._is_exhausted:
            return None
        if (params := search.propose(self._sweep)) is None:
            self._is_exhausted = True
            self._say(f"The ranges have no combination left to try after {len(trials)} trials.")
            return None
        trials.append(Trial(len(trials), params))
        self._save()
        return trials[-1]

    def _start(self, trial: Trial) -> None:
        run = self._folder.run(trial)
        self._say(results.beginning(trial, resumes=run.has_checkpoint()))
        trainer = Trainer(run, self._sweep.space.recipe(trial.params), self._flags)
        self._running[trial.number] = trainer
        self._children.append(trainer)

    def _follow(self, trial: Trial, status: int | None) -> None:
        trainer = self._running[trial.number]
        if trial.state == UNFINISHED and self._is_poor(trial, trainer):
            trainer.stop()
            self._end(trial, PRUNED)
        if status is None:
            return
        self._children.remove(self._running.pop(trial.number))
        if trial.state != UNFINISHED:
            return
        if error := trainer.failure(status):
            if "--debug" in self._flags:
                sys.stderr.write(trainer.output())
            self._fail(trial, error)
        else:
            self._end(trial, COMPLETE)

    def _is_poor(self, trial: Trial, trainer: Trainer) -> bool:
        """Judges each new epoch in turn, so that it does not matter when the log is looked at."""
        curve = [point for point in trainer.scores() if math.isfinite(point[1])]
        # The base settings are what the best is compared with.
        may_prune = self._sweep.prune and trial.number > 0
        for count in range(len(trial.curve) + 1, len(curve) + 1):
            if may_prune and search.should_prune(self._sweep, trial.params, curve[:count]):
                trial.curve = curve[:count]
                return True
        trial.curve = curve
        return False

    def _fail(self, trial: Trial, error: str) -> None:
        has_diverged = DIVERGED in error
        has_trained = self._has_scored or any(x.curve for x in self._sweep.trials)
        if trial.number == 0 and not (has_diverged or has_trained):
            # It stays unfinished, and so is tried again once the cause is gone.
            raise ValueError(f"The base settings fail, so the sweep has stopped. {error}")
        trial.error = f"{DIVERGED}." if has_diverged else error
        self._end(trial, FAILED)
        if has_diverged or self._has_scored:
            return
        # A message may name the trial's folder, or the step at which it failed.
        self._errors.append(wording := re.sub(r"\d+", "", error))
        if self._errors.count(wording) >= _SAME_FAILURES:
            raise ValueError(
                f"{_SAME_FAILURES} trials have failed alike, so the sweep has stopped. {error}"
            )

    def _end(self, trial: Trial, state: str) -> None:
        trial.state = state
        self._has_scored |= state != FAILED
        self._save()
        self._say(results.ending(self._sweep, trial))

    def _save(self) -> None:
        self._folder.save(self._sweep)
        results.write(self._folder, self._sweep)
