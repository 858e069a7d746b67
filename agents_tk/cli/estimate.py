"""`agents-tk estimate`."""

from pathlib import Path
from typing import Any

import click

from agents_tk.cli import policies
from agents_tk.cli.device import device_option
from agents_tk.cli.options import agent_option, column_options, columns_file_option, given_columns
from agents_tk.cli.reporting import debug_option, import_quietly
from agents_tk.core import signals


@click.command(epilog=policies.KINDS)
@click.argument("policy", type=policies.Policy())
@click.argument("data")
@click.option(
    "--method",
    type=click.Choice(["doubly-robust", "importance-weighting", "fitted-q"], case_sensitive=False),
    help="The first two are for one decision, and the last for episodes.  [default: by the log]",
)
@policies.greedy_option
@policies.json_option
@columns_file_option
@column_options
@policies.seed_option
@agent_option
@device_option
@debug_option
def estimate(
    policy: Path | str, data: str, method: str | None, greedy: bool, as_json: bool, **flags: Any
) -> None:
    """Estimate from a log what a policy would score, before it is shipped.

    DATA is a table, a client's log of decisions, a recording, or minari:ID. A table's columns are
    by default those that the policy has learnt from. The rows that it learnt from are left out.
    """
    with signals.interruptible():
        columns = given_columns(flags)
        policies.prepare([policy], flags)
        scoring = import_quietly("agents_tk.runs.scoring")
        result = scoring.estimate(
            policy,
            data,
            columns,
            method=method and method.replace("-", "_"),
            greedy=greedy,
            seed=flags["seed"],
        )
    policies.echo_json(result.to_json()) if as_json else click.echo(result)
