"""`agents-tk evaluate`."""

import json
import re
from pathlib import Path
from typing import Any

import click

from agents_tk.cli.device import device_option, use_device
from agents_tk.cli.options import Checked, agent_option, import_own_agent
from agents_tk.cli.reporting import allow_own_modules, debug_option, import_quietly
from agents_tk.core import signals
from agents_tk.core.rules import COUNT, SEED


def _path_or_url(context: click.Context, parameter: click.Parameter, text: str) -> Any:
    if "://" in text:
        return text
    if re.match(r"[\w.-]+:\d+/", text) and not Path(text).exists():
        raise click.BadParameter(f"begin the server's URL {text!r} with http:// or grpc://.")
    return click.Path(exists=True, path_type=Path).convert(text, parameter, context)


@click.command()
@click.argument("path", callback=_path_or_url)
@click.option(
    "--env",
    help="A Gymnasium id, or module:factory.  [default: the run's env, unless that is a module's]",
)
@click.option("--episodes", type=Checked(COUNT), default=20, show_default=True, help="How many.")
@click.option("--seed", type=Checked(SEED), default=0, show_default=True, help="Seeds them.")
@click.option("--greedy/--sample", default=True, help="Take the best actions, or draw them.")
@click.option("--max-episode-steps", type=Checked(COUNT), help="Cut off an episode this long.")
@click.option(
    "--video",
    "film",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also film the first episode, as this .gif or .mp4 file.",
)
@click.option(
    "--record",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write the episodes to this new .npz file, for cloning.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@agent_option
@device_option
@debug_option
def evaluate(
    path: Path | str, env: str | None, as_json: bool, agent: str | None, device: str, **options: Any
) -> None:
    """Score a policy on the real env.

    PATH is a run folder, an export (a version, or its base folder), a checkpoint, a .keras file, or
    a server's URL: http://HOST:8501/v1/models/NAME or grpc://HOST:8500/NAME.
    """
    if env and ":" in env and "://" not in env:
        allow_own_modules()
    use_device(device)
    import_own_agent(agent)
    with signals.interruptible():
        result = import_quietly().score(path, env, **options) | {"episodes": options["episodes"]}
    template = (
        "{env}: mean return {episode_return:.2f}, mean length {episode_length:.1f}, "
        "over {episodes} episodes"
    )
    if "win_rate" in result:
        template += ": {win_rate:.0%} won, {draw_rate:.0%} drawn and {loss_rate:.0%} lost"
    click.echo(json.dumps(result) if as_json else template.format(**result))
