"""Learning curves, with a band over the seeds of each setup."""

import csv
import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agents_tk.core.figures import drawing
from agents_tk.core.rules import suggestion
from agents_tk.runs.folder import RunFolder
from agents_tk.settings import CLASS_NAMES
from exporters.formats.versioned import damaged

# Runs that differ only in these are repeats of one setup.
_INCIDENTAL = ("seed", "epochs", "time_budget", "checkpoint_seconds", "keep_checkpoints")


@dataclasses.dataclass
class Curve:
    """One setup's mean and range, at each step that all its runs have reached."""

    label: str
    steps: np.ndarray
    runs: np.ndarray  # `[runs, steps]`


def find_runs(paths: Sequence[Path]) -> list[RunFolder]:
    """Takes run folders, and folders of them."""
    runs: dict[Path, RunFolder] = {}
    for path in paths:
        nearby = [path] if RunFolder(path).record.is_file() else sorted(path.iterdir())
        if not (found := [run for run in map(RunFolder, nearby) if run.record.is_file()]):
            raise FileNotFoundError(f"'{path}' is not a run folder, and holds none.")
        runs |= {run.root.resolve(): run for run in found}
    return list(runs.values())


def curves(runs: Sequence[RunFolder], metric: str) -> list[Curve]:
    """Groups runs by their settings, and names each group by what sets it apart."""
    setups: list[dict[str, Any]] = []
    series: list[list[np.ndarray]] = []
    logs = [_read(run.log, metric) for run in runs]
    # One run may lack a column that the others have, as a loss during its warm-up.
    if (columns := list({x: None for names, _ in logs for x in names})) and metric not in columns:
        raise ValueError(
            f"No log.csv has `{metric}`.{suggestion(metric, columns)} The columns are {columns}"
        )
    for run, (_, points) in zip(runs, logs, strict=True):
        if not points.size:
            warnings.warn(f"'{run.root}' has logged no `{metric}` yet.", stacklevel=2)
            continue
        setup = {key: x for key, x in run.setup().items() if key not in _INCIDENTAL}
        if setup not in setups:
            setups.append(setup)
            series.append([])
        series[setups.index(setup)].append(points)
    if not series:
        raise ValueError(f"No run has logged `{metric}`. Wait for an epoch to end.")
    result = []
    for setup, group in zip(setups, series, strict=True):
        first, last = max(x[0, 0] for x in group), min(x[-1, 0] for x in group)
        steps = np.unique(np.concatenate([x[:, 0] for x in group]))
        steps = steps[(steps >= min(first, last)) & (steps <= last)]
        values = np.array([np.interp(steps, *x.T) for x in group])
        result.append(Curve(_label(setup, setups, len(group)), steps, values))
    return result


def draw(lines: Sequence[Curve], metric: str, out: Path) -> None:
    """Writes the picture."""
    with drawing(out, 7, 3.6 + 0.2 * len(lines)) as figure:
        from matplotlib import ticker

        axes = figure.add_subplot(xlabel="env steps", ylabel=metric.replace("_", " "))
        handles = []
        for curve in lines:
            marker = "o" if len(curve.steps) == 1 else ""
            handles += axes.plot(curve.steps, curve.runs.mean(0), marker=marker)
            band = curve.runs.min(0), curve.runs.max(0)
            axes.fill_between(curve.steps, *band, color=handles[-1].get_color(), alpha=0.2, lw=0)
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlim(left=0)
        axes.grid(alpha=0.25)
        labels = [curve.label for curve in lines]
        figure.legend(handles, labels, loc="outside upper center", frameon=False)


def _read(log: Path, metric: str) -> tuple[list[str], np.ndarray]:
    """Returns the columns, and rows of a step and its value. One being written is left out."""
    text = log.read_text("utf-8-sig", errors="replace") if log.exists() else ""
    reader = csv.reader(lines := text.rstrip().splitlines())
    points: list[tuple[float, float]] = []
    try:
        if "env_steps" not in (columns := next(reader, [])) and lines:
            raise ValueError("there is no `env_steps` among names that commas separate")
        for cells in filter(lambda cells: "".join(cells).strip(), reader):
            if len(cells) < len(columns) and reader.line_num == len(lines):
                break
            if len(cells) != len(columns):
                raise ValueError(f"it has {len(cells)} cells for {len(columns)} columns")
            if value := (row := dict(zip(columns, cells, strict=True))).get(metric):
                if not (points[-1][0] if points else 0) <= float(row["env_steps"]) < np.inf:
                    raise ValueError(f"`env_steps` must rise, and is {row['env_steps']}")
                points.append((float(row["env_steps"]), float(value)))
    except (csv.Error, ValueError) as error:
        cause = ValueError(f"line {reader.line_num}: {error}")
        raise damaged(log, cause, "`agents-tk train --resume` writes it anew.") from error
    found = np.array(points).reshape(-1, 2)
    return columns, found[np.isfinite(found[:, 1])]


def _label(setup: dict[str, Any], setups: list[dict[str, Any]], count: int) -> str:
    rivals = [x for x in setups if (x["env"], x["agent"]) == (setup["env"], setup["agent"])]
    apart = [f"{key}={x}" for key, x in setup.items() if any(y[key] != x for y in rivals)]
    agent = CLASS_NAMES.get(setup["agent"], setup["agent"])
    label = ", ".join([f"{agent} on {setup['env']}", *apart])
    label = label if len(label) <= 70 else label[:67] + "..."
    return label + (f" (mean and range of {count} runs)" if count > 1 else "")
