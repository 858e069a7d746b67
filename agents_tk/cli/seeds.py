"""`agents-tk train --seeds N`."""

import shlex
import signal
import sys
from pathlib import Path
from typing import Any

import click

from agents_tk.external.opened import is_address
from agents_tk.runs import config_file, seeds
from agents_tk.runs.folder import RunFolder
from agents_tk.runs.recipe import KEYS, Recipe


def train_seeds(count: int, values: dict[str, Any], flags: list[str]) -> None:
    """Trains each seed in turn into a folder of its own, and prints the summary."""
    out, resume = values.pop("out", None), "--resume" in flags
    if not out:
        new = Recipe.resolve(values)
        out = RunFolder.numbered(new.env, new.agent, latest=resume).root
    recipe = _settle(root := Path(str(out)).expanduser(), values, resume)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    scores = {}
    try:
        for seed in range(first := recipe.run.seed or 0, first + count):
            scores[seed] = seeds.train_one(
                root / f"seed-{seed}", recipe.values() | {"seed": seed}, flags
            )
    except BaseException:
        if not any(root.glob("seed-*")):
            RunFolder(root).settings.unlink()
        elif "--quiet" not in flags:
            where = shlex.quote(str(root))
            click.echo(f"To go on with all: agents-tk train --seeds {count} --resume --out {where}")
        raise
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


def _settle(root: Path, values: dict[str, Any], resume: bool) -> Recipe:
    """Returns the first seed's recipe. It is kept, so that a resumed set is of one setup."""
    settings = (folder := RunFolder(root)).settings
    if folder.record.exists() or (settings.exists() and not resume):
        raise FileExistsError(f"'{root}' holds a run, or a set to --resume. Choose another folder.")
    if settings.exists():
        recipe = Recipe.resolve(config_file.read(settings, KEYS)).resumed(
            values | {"preset": False}
        )
    else:
        recipe = Recipe.resolve(
            values | ({"seed": 0} if values.get("seed") in (None, "none") else {})
        )
    if is_address(recipe.env):
        raise ValueError(f"--seeds needs an env that it can make, not the address {recipe.env}.")
    config_file.write(settings, recipe.values())
    return recipe
