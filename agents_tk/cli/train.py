"""`agents-tk train`."""

import dataclasses
import shlex
from pathlib import Path
from typing import Any

import click

from agents_tk.cli.options import given, refuse_foreign_flags, settings_options
from agents_tk.cli.reporting import debug_option, import_quietly
from agents_tk.runs.folder import RunFolder
from agents_tk.runs.presets import PRESETS, RunSettings, find_preset
from agents_tk.settings import AGENT_SETTINGS


@click.command(
    epilog="\n\n".join(f"Presets for {name}: {', '.join(envs)}." for name, envs in PRESETS.items())
)
@click.argument("env")
@click.option(
    "--agent",
    type=click.Choice(list(AGENT_SETTINGS), case_sensitive=False),
    default="ppo",
    show_default=True,
    help="The algorithm.",
)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    help="The run folder.  [default: runs/ENV-AGENT-N]",
)
@click.option(
    "--preset/--no-preset",
    default=True,
    help="Start from the env's tuned settings, if it has any. Flags override them.",
)
@settings_options({"run": RunSettings})
@settings_options(AGENT_SETTINGS)
@click.option("--quiet", is_flag=True, help="Print only the exported policy's path.")
@debug_option
def train(env: str, agent: str, out: Path | None, preset: bool, quiet: bool, **flags: Any) -> None:
    """Train an agent on ENV, and export its policy.

    ENV is a Gymnasium id, or module:factory for a function that makes your own env.
    """
    tuned = find_preset(agent, env) if preset else {}
    values = tuned | given(flags)
    run_names = [field.name for field in dataclasses.fields(RunSettings)]
    run = RunSettings(**{name: values.pop(name) for name in run_names if name in values})
    refuse_foreign_flags(values, agent, AGENT_SETTINGS)
    settings = AGENT_SETTINGS[agent].from_arguments(values)
    folder = RunFolder(out) if out else RunFolder.unused(env, agent)
    folder.require_free()
    if not quiet:
        start = "its preset" if tuned else "the default settings"
        click.echo(f"Training {agent} on {env} from {start}, into {folder.root}")
    actions = import_quietly()
    try:
        path = actions.train(folder, env, agent, settings, run, verbose=0 if quiet else "auto")
    except BaseException:
        if folder.agent.exists() and not quiet:
            command = f"agents-tk export {shlex.quote(str(folder.root))}"
            click.echo(f"The last whole epoch is in {folder.agent}. To export it: {command}")
        raise
    click.echo(path if quiet else f"Exported the policy to {path}")
