"""`agents-tk explain`."""

from pathlib import Path
from typing import Any

import click

from agents_tk.cli import policies
from agents_tk.cli.options import Checked, picture_option
from agents_tk.core import signals
from agents_tk.core.figures import require_drawable
from agents_tk.core.rules import COUNT


@click.command(epilog=policies.KINDS.removesuffix(", or random.") + ".")
@click.argument("policy", type=policies.Policy())
@picture_option("episode.png")
@click.option(
    "--steps", type=Checked(COUNT), default=1000, show_default=True, help="Env steps to play."
)
@policies.playing_options
def explain(policy: Path | str, out: Path, **flags: Any) -> None:
    """Draw one of a policy's episodes, and list the inputs that its actions depend on."""
    require_drawable(out)
    with signals.interruptible():
        result = policies.open_contest([policy], flags).explain(str(policy), **flags)
    result.plot(out)
    click.echo(f"{result}\nDrew {out}")
