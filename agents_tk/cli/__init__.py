"""The `agents-tk` command. Nothing here imports TensorFlow until a command runs."""

import click

import agents_tk
from agents_tk.cli.check import check
from agents_tk.cli.compare import compare
from agents_tk.cli.control import control
from agents_tk.cli.drift import drift
from agents_tk.cli.estimate import estimate
from agents_tk.cli.evaluate import evaluate
from agents_tk.cli.explain import explain
from agents_tk.cli.export import export
from agents_tk.cli.inspect import inspect
from agents_tk.cli.mcp import mcp
from agents_tk.cli.plot import plot
from agents_tk.cli.report import report
from agents_tk.cli.reporting import run_reporting_errors
from agents_tk.cli.serve import serve
from agents_tk.cli.shipping import label, promote, rollback, versions
from agents_tk.cli.sweep import sweep
from agents_tk.cli.train import train


@click.group(
    commands=[
        check,
        train,
        sweep,
        control,
        mcp,
        plot,
        evaluate,
        estimate,
        compare,
        explain,
        report,
        export,
        inspect,
        serve,
        versions,
        promote,
        rollback,
        label,
        drift,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(agents_tk.__version__, prog_name="agents-tk")
def commands() -> None:
    """Train reinforcement-learning agents, and export and serve their policies."""


def main() -> None:
    """Runs the command line."""
    run_reporting_errors(commands)
