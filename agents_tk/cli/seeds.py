"""`agents-tk train --seeds N`."""

import signal
import sys
from pathlib import Path
from typing import Any

import click

from agents_tk.external.opened import is_address
from agents_tk.runs import seeds
from agents_tk.runs.folder import RunFolder
from agents_tk.runs.recipe import Recipe


def train_seeds(count: int, values: dict[str, Any], flags: list[str]) -> None:
    """Trains each seed in turn into a folder of its own, and prints the summary."""
    out, first = values.pop("out", None), values.get("seed")
    recipe = Recipe.resolve(values | {"seed": 0 if first in (None, "none") else first})
    if is_address(recipe.env):
        raise ValueError(f"--seeds needs an env that it can make, not the address {recipe.env}.")
    numbered = RunFolder.numbered(recipe.env, recipe.agent, latest="--resume" in flags)
    root = Path(str(out)).expanduser() if out else numbered.root
    if RunFolder(root).record.exists():
        raise FileExistsError(f"'{root}' holds a single run. Choose another folder.")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    scores = {
        seed: seeds.train_one(root / f"seed-{seed}", values | {"seed": seed}, flags)
        for seed in (index + (recipe.run.seed or 0) for index in range(count))
    }
    summary = seeds.summarize(root, scores)
    if "--quiet" not in flags:
        click.echo("\n".join(f"Seed {seed}: {score:.2f}" for seed, score in scores.items()))
        low, high = summary["interval"]
        click.echo(
            f"{recipe.env}: mean return {summary['mean']:.2f} over {count} seeds, with a "
            f"{seeds.CONFIDENCE:.0%} interval of {low:.2f} to {high:.2f}; "
            f"median {summary['median']:.2f}"
        )
    click.echo(root / seeds.SUMMARY)
