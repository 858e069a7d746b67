"""A sweep's trials, and the folder that keeps them."""

import contextlib
import dataclasses
import json
import math
import os
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import agents_tk
from agents_tk.core.files import exclusive, give_back
from agents_tk.core.rules import COUNT, Rule
from agents_tk.runs.agent_classes import find_settings, is_own
from agents_tk.runs.config_file import stored
from agents_tk.runs.folder import RunFolder
from agents_tk.runs.sweeps.space import Space
from exporters.formats.staging import remove_scratch, replacing
from exporters.formats.versioned import StoredFormat, reading

FORMAT = StoredFormat("sweep", 2)
UNFINISHED, COMPLETE, PRUNED, FAILED = "unfinished", "complete", "pruned", "failed"
_STATE = Rule(str, choices=(UNFINISHED, COMPLETE, PRUNED, FAILED))
_WAY_OUT = "Restore it from a backup. Without it, each trial is still a run folder."


@dataclasses.dataclass
class Trial:
    """One run of a sweep. Number 0 has the base settings."""

    number: int
    params: dict[str, Any]
    state: str = UNFINISHED
    # The env steps and the score of each epoch that has one.
    curve: list[tuple[int, float]] = dataclasses.field(default_factory=list)
    error: str = ""

    @property
    def score(self) -> float:
        """The last, since the best of many is partly luck."""
        return self.curve[-1][1]


@dataclasses.dataclass
class Sweep:
    """All that a sweep needs to go on. It is to have `count` trials in the end."""

    space: Space
    count: int
    prune: bool
    trials: list[Trial] = dataclasses.field(default_factory=list)

    def ranked(self) -> list[Trial]:
        """Returns the trials from best to worst. Of two that tie, the quicker learner wins."""

        def rank(trial: Trial) -> tuple[float, ...]:
            group = (COMPLETE, PRUNED, UNFINISHED, FAILED).index(trial.state)
            if trial.state not in (COMPLETE, PRUNED):
                return (group,)
            mean = statistics.fmean(score for _, score in trial.curve)
            return group, -self.space.sign * trial.score, -self.space.sign * mean

        return sorted(self.trials, key=rank)

    def best(self) -> Trial | None:
        """Returns the best of those that have trained to their end."""
        return next((trial for trial in self.ranked() if trial.state == COMPLETE), None)


@dataclasses.dataclass(frozen=True)
class SweepFolder:
    """Where each part of a sweep lives."""

    root: Path

    @property
    def record(self) -> Path:
        """The settings, the ranges and the trials, as JSON. Only this is read back."""
        return self.root / "sweep.json"

    @property
    def results(self) -> Path:
        """A row for each trial."""
        return self.root / "results.csv"

    @property
    def best(self) -> Path:
        """The best trial's settings, as a file for `train --config`."""
        return self.root / "best.toml"

    def run(self, trial: Trial) -> RunFolder:
        """Returns a trial's run folder."""
        return RunFolder(self.root / f"trial-{trial.number:03}")

    @contextlib.contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Holds the folder for a sweep. A new one that fails with nothing to keep gives it back."""
        if self.root.exists() and not self.root.is_dir():
            raise NotADirectoryError(f"'{self.root}' is a file. Name a folder for the sweep.")
        made = [x for x in (self.root, *self.root.parents) if not x.exists()]
        with contextlib.ExitStack() as afterwards, exclusive(self.root):
            if is_new := not (resume and self.record.exists()):
                self._require_empty()
            for file in self._files():
                remove_scratch(file)
            try:
                yield
            except Exception:
                if is_new and not any(RunFolder(x).has_checkpoint() for x in self._runs()):
                    for run in self._runs():
                        shutil.rmtree(run, ignore_errors=True)
                    for file in self._files():
                        file.unlink(missing_ok=True)
                    # Windows removes no file that is open, as the lock's still is.
                    afterwards.callback(give_back, self.root, made)
                raise

    def save(self, sweep: Sweep) -> None:
        """Writes the record."""
        record = {
            **FORMAT.header(),
            "agents_tk": agents_tk.__version__,
            "settings": sweep.space.values(),
            "count": sweep.count,
            "prune": sweep.prune,
            "trials": [
                {key: value for key, value in vars(trial).items() if key != "number"}
                for trial in sweep.trials
            ],
        }
        with replacing(self.record) as scratch:
            scratch.write_text(json.dumps(record, default=str) + "\n", encoding="utf-8")

    def load(self) -> Sweep:
        """Reads the record. This imports the user's own agent, if it names one."""
        record = FORMAT.read(self.record, _WAY_OUT)
        with reading(self.record, _WAY_OUT):
            agent = str(record["settings"]["agent"])
        if is_own(agent):
            find_settings(agent)  # A missing module is no damage to the record.
        with reading(self.record, _WAY_OUT):
            space = Space.resolve(stored(record["settings"]))
            trials = [_trial(space, *entry) for entry in enumerate(record["trials"])]
            prune = Rule(bool).check("prune", record["prune"])
            return Sweep(space, COUNT.check("count", record["count"]), prune, trials)

    def _files(self) -> tuple[Path, ...]:
        return self.record, self.results, self.best

    def _runs(self) -> list[Path]:
        return sorted(self.root.glob("trial-[0-9][0-9][0-9]*"))

    def _require_empty(self) -> None:
        if self.record.exists():
            raise FileExistsError(
                f"'{self.root}' already holds a sweep. Add --resume to go on with it, or choose "
                "another folder."
            )
        for path in (*self._files(), *self._runs(), RunFolder(self.root).record):
            if os.path.lexists(path):
                raise FileExistsError(
                    f"'{self.root}' already holds {path.name}. Choose another folder."
                )


def _trial(space: Space, number: int, entry: dict[str, Any]) -> Trial:
    params = space.swept(space.recipe({name: entry["params"][name] for name in space.ranges}))
    curve = [(COUNT.check("env_steps", steps), float(score)) for steps, score in entry["curve"]]
    state = _STATE.check("state", entry["state"])
    if not all(math.isfinite(x) for _, x in curve) or (state in (COMPLETE, PRUNED) and not curve):
        raise ValueError(f"trial {number} lacks a finite score")
    return Trial(number, params, state, curve, str(entry["error"]))
