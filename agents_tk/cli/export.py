"""`agents-tk export`."""

from pathlib import Path

import click

from agents_tk.cli.reporting import debug_option, import_actions


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    help="The base folder of the versions.  [default: the run's policy folder]",
)
@debug_option
def export(path: Path, out: Path | None) -> None:
    """Export an agent's policy as a new version.

    PATH is a run folder or a .keras file.
    """
    click.echo(f"Exported the policy to {import_actions().export(path, out)}")
