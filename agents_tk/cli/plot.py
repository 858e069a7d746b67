"""`agents-tk plot`."""

import importlib
from pathlib import Path

import click

from agents_tk.cli.options import picture_option, runs_argument
from agents_tk.cli.reporting import debug_option


@click.command()
@runs_argument
@click.option(
    "--metric",
    "metrics",
    multiple=True,
    help="A column of log.csv. Repeat it for more.  [default: the return, of validation if any]",
)
@picture_option("curves.png")
@debug_option
def plot(runs: tuple[Path, ...], metrics: tuple[str, ...], out: Path) -> None:
    """Draw learning curves.

    RUNS are run folders, or folders of them. Runs that differ only in their seed become one line,
    their mean, in a band from the lowest to the highest.
    """
    plots = importlib.import_module("agents_tk.runs.plots")
    found = plots.find_runs(runs)
    wanted = metrics or [plots.preferred(found, "episode_return")]
    plots.draw({metric: plots.curves(found, metric) for metric in wanted}, out)
    click.echo(f"Drew {out}")
