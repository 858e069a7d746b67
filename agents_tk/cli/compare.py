"""`agents-tk compare`."""

import itertools
from pathlib import Path
from typing import Any

import click

from agents_tk.cli import policies
from agents_tk.cli.options import Checked, info_keys_option
from agents_tk.core import signals
from agents_tk.core.rules import COMPARED_EPISODES, MODE


@click.command(epilog=policies.KINDS)
@click.argument("named", metavar="POLICY POLICY...", nargs=-1, type=policies.Policy())
@click.option(
    "--episodes",
    type=Checked(COMPARED_EPISODES),
    default=100,
    show_default=True,
    help="How many each plays.",
)
@click.option(
    "--metric",
    default="episode_return",
    show_default=True,
    help="The figure to judge by, such as success_rate or info/KEY.",
)
@click.option(
    "--mode", type=Checked(MODE), default="max", show_default=True, help="Which end of it is best."
)
@info_keys_option
@policies.greedy_option
@policies.cut_off_option
@policies.json_option
@policies.playing_options
def compare(named: tuple[Path | str, ...], as_json: bool, **flags: Any) -> None:
    """Play several policies on the same episodes, and say which is better."""
    if len(named) < 2:
        raise click.UsageError("Name two or more policies, as in `agents-tk compare RUN random`.")
    with signals.interruptible():
        contest = policies.open_contest(named, flags)
        result = contest.compare(**flags)
    if not as_json:
        click.echo(f"{contest.title}\n{result}")
        return
    pairs = [
        {
            "policies": list(pair),
            **result.difference(*pair)._asdict(),
            "better": result.better(*pair),
        }
        for pair in itertools.combinations(result.scores, 2)
    ]
    head = {
        "env": contest.env_name,
        "env_options": contest.env_options,
        **{x: flags[x] for x in ("episodes", "metric", "mode")},
    }
    policies.echo_json(head | {"winner": result.winner, "scores": result.scores, "pairs": pairs})
