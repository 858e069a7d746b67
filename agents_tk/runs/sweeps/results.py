"""What a sweep has found: lines and a table for the screen, a CSV, and the best settings."""

import csv
import warnings
from typing import Any

from agents_tk.runs import config_file
from agents_tk.runs.sweeps.ranges import shown
from agents_tk.runs.sweeps.state import (
    COMPLETE,
    FAILED,
    PRUNED,
    UNFINISHED,
    Sweep,
    SweepFolder,
    Trial,
)
from exporters.formats.staging import replacing


def write(folder: SweepFolder, sweep: Sweep) -> None:
    """Writes the table and the best settings anew. Both follow from the record."""
    if best := sweep.best():
        config_file.write(folder.best, sweep.space.recipe(best.params).values())
    try:
        with (
            replacing(folder.results) as scratch,
            scratch.open("w", newline="", encoding="utf-8") as file,
        ):
            csv.writer(file).writerows(map(_for_spreadsheets, row) for row in _rows(sweep))
    except PermissionError as error:  # As when Excel has it open.
        warnings.warn(f"'{folder.results}' will be written later: {error.strerror}", stacklevel=2)


def table(sweep: Sweep) -> str:
    """Returns the trials from best to worst, in columns."""
    head, *rows = _rows(sweep)
    lines = [head[:-1]]
    for number, state, score, steps, *params, _ in rows:
        name, count = f"{number}{' (base)' * (number == 0)}", f"{steps:,}" if steps else ""
        lines.append([name, state, _number(score), count, *map(shown, params)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(_printable("  ".join(map(str.ljust, x, widths))).rstrip() for x in lines)


def opening(folder: SweepFolder, sweep: Sweep) -> str:
    """Says what the sweep is to do."""
    base, done = sweep.space.base, sum(trial.state != UNFINISHED for trial in sweep.trials)
    goal = f"{'highest' if sweep.space.sign > 0 else 'lowest'} {sweep.space.monitor}"
    return _printable(
        f"Sweeping {base.agent} on {base.env} for the {goal}, with seed {base.run.seed}: "
        f"up to {sweep.count} trials{f' ({done} done)' * bool(done)} into {folder.root}"
    )


def beginning(trial: Trial, resumes: bool) -> str:
    """Returns the line for a trial that starts."""
    params = " ".join(f"{name}={shown(value)}" for name, value in trial.params.items())
    base = "the base settings, " * (trial.number == 0)
    return _printable(f"Trial {trial.number} {'resumes' if resumes else 'starts'}: {base}{params}")


def ending(sweep: Sweep, trial: Trial) -> str:
    """Returns the line for a trial that has ended."""
    if trial.state == FAILED:
        return _printable(f"Trial {trial.number} failed: {trial.error}")
    score = _number(trial.score)
    if trial.state == PRUNED:
        return f"Trial {trial.number} is pruned at {score}, after {trial.curve[-1][0]:,} steps"
    is_best = trial is sweep.best() and trial.number > 0
    return f"Trial {trial.number} scores {score}{', the best so far' * is_best}"


def verdict(sweep: Sweep, best: Trial) -> str:
    """Says whether tuning has helped."""
    base, score = sweep.trials[0], f"{sweep.space.monitor} {_number(best.score)}"
    if best is base:
        return _printable(f"No trial beats the base settings, with {score}.")
    if base.state != COMPLETE:
        other = "The base settings have failed."
    elif base.score == best.score:
        other = "The base settings score the same, with a worse mean over the epochs."
    else:
        other = f"The base settings score {_number(base.score)}."
    return _printable(f"Trial {best.number} is the best, with {score}. {other}")


def _rows(sweep: Sweep) -> list[list[Any]]:
    head = ["trial", "state", sweep.space.monitor, "env_steps", *sweep.space.ranges, "error"]
    rows: list[list[Any]] = [head]
    for trial in sweep.ranked():
        steps = trial.curve[-1][0] if trial.curve else ""
        score = trial.score if trial.state in (COMPLETE, PRUNED) else ""
        rows.append([trial.number, trial.state, score, steps, *trial.params.values(), trial.error])
    return rows


def _number(score: float | str) -> str:
    return f"{score:.5g}" if score != "" else ""


def _for_spreadsheets(cell: Any) -> str:
    """A spreadsheet runs text that begins as a formula does, unless an apostrophe is before it."""
    text = _printable(shown(cell))
    is_formula = isinstance(cell, str) and text.lstrip().startswith(("=", "+", "-", "@"))
    return "'" * is_formula + text


def _printable(text: str) -> str:
    """An env's error, or a record that was sent, could hold a terminal's control codes."""
    return "".join(x if x.isprintable() else " " for x in text)
