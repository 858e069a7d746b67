"""`agents-tk mcp`."""

from pathlib import Path

import click

from agents_tk.cli.reporting import debug_option
from agents_tk.control import mcp_tools

_GROUP = click.Choice(list(mcp_tools.GROUPS), case_sensitive=False)


@click.command()
@click.argument("run", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--enable", type=_GROUP, multiple=True, help="Offer a group. Only stop is off at first."
)
@click.option(
    "--disable", type=_GROUP, multiple=True, help="Hide a group. This wins over --enable."
)
@debug_option
def mcp(run: Path, enable: tuple[str, ...], disable: tuple[str, ...]) -> None:
    """Offer a run's controls as Model Context Protocol tools, on standard input and output.

    RUN is the folder of an `agents-tk train`, which may start later. The flags may be repeated.
    """
    hidden = (set(mcp_tools.OFF_BY_DEFAULT) - set(enable)) | set(disable)
    mcp_tools.serve(run.expanduser(), [group for group in mcp_tools.GROUPS if group not in hidden])
