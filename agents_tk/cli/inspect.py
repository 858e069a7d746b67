"""`agents-tk inspect`."""

from pathlib import Path

import click

from agents_tk.cli.reporting import debug_option, import_quietly
from agents_tk.runs.folder import policy_folder


@click.command()
@click.argument("path", type=click.Path(exists=True, file_okay=False, path_type=Path))
@debug_option
def inspect(path: Path) -> None:
    """Print an export's specs and signatures, and a request that works.

    PATH is a version folder, its base folder or a run folder.
    """
    click.echo(import_quietly().describe(policy_folder(path)))
