"""`agents-tk export`."""

from pathlib import Path

import click

from agents_tk.cli.reporting import debug_option, import_quietly, without_noise


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["savedmodel", "litert", "onnx"], case_sensitive=False),
    default="savedmodel",
    show_default=True,
    help="The last two hold the greedy policy in one file, and need the extra of their name.",
)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    help="The base folder of the versions, or the file to write.  [default: in the run folder]",
)
@debug_option
def export(path: Path, format_name: str, out: Path | None) -> None:
    """Export a policy as a new version, or as a LiteRT or ONNX file.

    PATH is a run folder or a .keras file. For LiteRT and ONNX it may also be an export.
    """
    actions = import_quietly()
    if format_name == "savedmodel":
        result = actions.export(path, out)
    else:
        with without_noise():
            result = actions.convert(path, out, format_name)
    click.echo(f"Exported the policy to {result}")
