"""`agents-tk report`."""

from pathlib import Path
from typing import Any

import click

from agents_tk.cli import policies
from agents_tk.cli.options import Checked, info_keys_option, runs_argument
from agents_tk.cli.reporting import import_quietly
from agents_tk.core import signals
from agents_tk.core.figures import require_drawable
from agents_tk.core.rules import COMPARED_EPISODES


@click.command(epilog=policies.KINDS)
@runs_argument
@click.option(
    "--baseline",
    "baselines",
    type=policies.Policy(),
    multiple=True,
    help="A policy to compare them with, besides random. Repeat it for more.",
)
@click.option(
    "--episodes",
    type=Checked(COMPARED_EPISODES),
    default=50,
    show_default=True,
    help="How many each policy plays.",
)
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    default="report.html",
    show_default=True,
    help="The page to write.",
)
@info_keys_option
@policies.playing_options
def report(runs: tuple[Path, ...], baselines: tuple[Any, ...], out: Path, **flags: Any) -> None:
    """Write one HTML page with diagnoses, learning curves, baselines, an episode and the settings.

    RUNS are run folders, or folders of them.
    """
    if out.suffix.lower() not in (".html", ".htm"):
        raise click.BadParameter(f"it must end in .html, not {out.name!r}.", param_hint="--out")
    require_drawable()
    policies.prepare(baselines, flags)
    with signals.interruptible():
        page = import_quietly("agents_tk.runs.report").Report(runs)
        page.play(baselines, **flags)
        page.write(out)
    click.echo(f"Wrote {out}")
