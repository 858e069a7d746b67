"""`agents-tk plot`."""

import importlib
from pathlib import Path

import click

from agents_tk.cli.reporting import debug_option


@click.command()
@click.argument(
    "runs", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option("--metric", default="episode_return", show_default=True, help="A column of log.csv.")
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    default="curves.png",
    show_default=True,
    help="A .png, .svg or .pdf file.",
)
@debug_option
def plot(runs: tuple[Path, ...], metric: str, out: Path) -> None:
    """Draw learning curves.

    RUNS are run folders, or folders of them. Runs that differ only in their seed become one line,
    their mean, in a band from the lowest to the highest.
    """
    plots = importlib.import_module("agents_tk.runs.plots")
    plots.draw(plots.curves(plots.find_runs(runs), metric), metric, out)
    click.echo(f"Drew {out}")
