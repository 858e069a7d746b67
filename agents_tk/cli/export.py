"""`agents-tk export`."""

from pathlib import Path

import click

from agents_tk.cli.device import device_option, use_device
from agents_tk.cli.options import Checked, agent_option, import_own_agent, metadata_option
from agents_tk.cli.reporting import debug_option, import_quietly, without_noise
from agents_tk.core.rules import COUNT

_SUFFIXES = {".tflite": "litert", ".onnx": "onnx"}


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["savedmodel", "litert", "onnx", "godot"], case_sensitive=False),
    help="litert and onnx hold the greedy policy in one file, and need the extra of their name. "
    "godot is ONNX for Godot RL Agents' plugin.  "
    "[default: by the suffix of --out, or else savedmodel]",
)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    help="The base folder of the versions, or the file to write.  [default: in the run folder]",
)
@click.option(
    "--simulations", type=Checked(COUNT), help="For AlphaZero: export a search of this size too."
)
@click.option(
    "--allow-changes",
    is_flag=True,
    help="Publish it though it takes or gives other things than the live version.",
)
@click.option(
    "--wrappers-applied",
    is_flag=True,
    help="The serving side applies those of the env's wrappers that an export cannot hold.",
)
@click.option("--stage", is_flag=True, help="Keep it from going live until it is promoted.")
@metadata_option
@agent_option
@device_option
@debug_option
def export(
    path: Path,
    format_name: str | None,
    out: Path | None,
    simulations: int | None,
    agent: str | None,
    device: str,
    stage: bool,
    metadata: dict[str, str],
    **consent: bool,
) -> None:
    """Export a policy as a new version, or as a LiteRT or ONNX file.

    PATH is a run folder, a checkpoint or a .keras file. For LiteRT and ONNX it may be an export.
    """
    use_device(device)
    import_own_agent(agent)
    actions, say = import_quietly(), click.echo
    format_name = format_name or _SUFFIXES.get(out.suffix.lower() if out else "", "savedmodel")
    if format_name == "savedmodel":
        result = actions.export(path, out, simulations, metadata, say, stage=stage, **consent)
    elif simulations or stage or metadata:
        flag = "--simulations" if simulations else "--stage" if stage else "--metadata"
        raise click.UsageError(f"{flag} needs the savedmodel format.")
    else:
        with without_noise():
            result = actions.convert(path, out, format_name, say, **consent)
    click.echo(f"Exported the policy to {result}")
