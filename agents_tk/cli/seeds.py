"""`agents-tk train --seeds N`."""

import shlex
from pathlib import Path
from typing import Any

import click

from agents_tk.core import signals
from agents_tk.datasets.columns import names_dataset
from agents_tk.external.opened import is_address
from agents_tk.runs import config_file, seeds
from agents_tk.runs.folder import RunFolder
from agents_tk.runs.recipe import KEYS, Recipe, origin
from exporters.formats.versioned import damaged


def train_seeds(count: int, values: dict[str, Any], config: Path | None, flags: list[str]) -> None:
    """Trains each seed in turn into a folder of its own, and prints the summary."""
    out, resume = values.pop("out", None), "--resume" in flags
    if not out:
        new = Recipe.resolve(values)
        out = RunFolder.numbered(new.env, new.agent, latest=resume).root
    settings = RunFolder(root := Path(str(out)).expanduser()).settings
    is_new = not settings.exists()
    recipe = _settle(root, values, resume)
    if "--quiet" not in flags:
        start = origin(recipe, values["preset"], config) if is_new else "the set's settings"
        click.echo(f"Running {count} seeds of {recipe.agent} on {recipe.env} from {start}")
    scores = {}
    try:
        with signals.handled(_leave):
            for seed in range(first := recipe.run.seed or 0, first + count):
                scores[seed] = seeds.train_one(settings, recipe.env, seed, flags)
    except BaseException:
        if not any(root.glob("seed-*")):
            settings.unlink()
        elif "--quiet" not in flags:
            where = shlex.quote(root.as_posix())
            click.echo(f"To go on with all: agents-tk train --seeds {count} --resume --out {where}")
        raise
    summary = seeds.summarize(root, scores)
    if "--quiet" not in flags:
        click.echo("\n".join(f"Seed {seed}: {score:.2f}" for seed, score in scores.items()))
        low, high = summary["interval"]
        click.echo(
            f"{recipe.env}: mean return {summary['mean']:.2f} over {count} seeds, with a "
            f"{summary['confidence']:.0%} interval of {low:.2f} to {high:.2f}; "
            f"median {summary['median']:.2f}"
        )
        if names_dataset(recipe.env):
            click.echo(
                "That is the seeds' spread alone. For the log's own, see `agents-tk estimate`."
            )
    click.echo(root / seeds.SUMMARY)


def _leave(number: int, frame: Any) -> None:
    raise signals.interruption(number)


def _settle(root: Path, values: dict[str, Any], resume: bool) -> Recipe:
    """Returns the first seed's recipe. It is kept, so that a resumed set is of one setup."""
    settings = (folder := RunFolder(root)).settings
    if folder.record.exists() or (settings.exists() and not resume):
        raise FileExistsError(f"'{root}' holds a run, or a set to --resume. Choose another folder.")
    if settings.exists():
        stored = config_file.read(settings, KEYS)
        try:
            before = Recipe.resolve(stored)
        except ValueError as error:
            way_out = "Copy the settings.toml of its first seed over it."
            raise damaged(settings, error, way_out) from error
        recipe = before.resumed(values | {"preset": False})
    else:
        recipe = Recipe.resolve(
            values | ({"seed": 0} if values.get("seed") in (None, "none") else {})
        )
    if is_address(recipe.env):
        raise ValueError(f"--seeds needs an env that it can make, not the address {recipe.env}.")
    if names_dataset(recipe.env) and not recipe.run.validation_split:
        raise ValueError(
            "--seeds scores each on rows that are held out, so keep --validation-split."
        )
    config_file.write(settings, recipe.values())
    return recipe
