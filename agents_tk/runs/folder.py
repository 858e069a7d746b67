"""Run folders: a trained agent with its settings, logs and exported policies."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import agents_tk
from agents_tk.control import address
from agents_tk.core.env_arguments import checked_info_keys, checked_options
from agents_tk.core.files import exclusive, give_back
from agents_tk.runs import config_file
from agents_tk.runs.agent_classes import find_settings, is_own
from agents_tk.runs.recipe import Recipe
from exporters.formats.staging import remove_scratch, replacing
from exporters.formats.versioned import StoredFormat, reading

FORMAT = StoredFormat("run", 3)
DEFAULT_PARENT = Path("runs")
_KINDS = {"env": str, "agent": str, "settings": dict, "run": dict}
_WAY_OUT = (
    "Restore it from a backup. Without it, `export` and `evaluate --env` still work, and `train "
    "--config` starts the run anew from its settings.toml."
)


def policy_folder(path: Path) -> Path:
    """Returns the base folder of a run's exports, and any other path as it is."""
    run = RunFolder(path)
    return run.policy if run.record.is_file() else path


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """Where each part of a run lives."""

    root: Path

    @property
    def record(self) -> Path:
        """The env, the agent and all settings, as JSON."""
        return self.root / "run.json"

    @property
    def agent(self) -> Path:
        """The agent as training has ended."""
        return self.root / "agent.keras"

    @property
    def settings(self) -> Path:
        """The same, as a file for `--config`."""
        return self.root / "settings.toml"

    @property
    def checkpoints(self) -> Path:
        """The newest checkpoints, and the best."""
        return self.root / "checkpoints"

    @property
    def log(self) -> Path:
        """One row of logs an epoch."""
        return self.root / "log.csv"

    @property
    def tensorboard(self) -> Path:
        """The same logs, for TensorBoard."""
        return self.root / "tensorboard"

    @property
    def policy(self) -> Path:
        """The base folder of the exported versions."""
        return self.root / "policy"

    @classmethod
    def numbered(cls, env: str, agent: str, latest: bool) -> "RunFolder":
        """Returns the `runs/<env>-<agent>-<number>` with the highest number, or a higher one."""
        stem = DEFAULT_PARENT / re.sub(r"[^\w.-]+", "-", f"{env}-{agent}").strip(".-")
        ends = [path.name[len(stem.name) + 1 :] for path in DEFAULT_PARENT.glob(f"{stem.name}-*")]
        highest = max((int(end) for end in ends if end.isdecimal()), default=0)
        return cls(Path(f"{stem}-{max(highest + (not latest), 1)}"))

    @classmethod
    def around(cls, path: Path) -> "RunFolder | None":
        """Returns the run that a path lies in, if it does."""
        nearby = map(cls, [path, *path.resolve().parents[:4]])
        return next((run for run in nearby if run.record.is_file()), None)

    def has_checkpoint(self) -> bool:
        """Whether there is anything to resume from."""
        return any(self.checkpoints.glob("**/*-step-*"))

    def saved_steps(self) -> int:
        """Returns the env steps of the newest checkpoint, or 0."""
        newest = sorted(self.checkpoints.glob("[0-9]*-step-[0-9]*"))[-1:]
        return sum(int(re.findall("[0-9]+", path.name)[1]) for path in newest)

    @contextlib.contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Holds the folder for a run. A new one that fails with nothing to keep gives it back."""
        if self.root.exists() and not self.root.is_dir():
            raise NotADirectoryError(f"'{self.root}' is a file. Name a folder for the run.")
        made = [x for x in (self.root, *self.root.parents) if not x.exists()]
        with contextlib.ExitStack() as afterwards, exclusive(self.root):
            is_new = not (resume and self.record.exists())
            if is_new and (taken := [x.name for x in self._parts() if os.path.lexists(x)]):
                fix = "Add --resume to go on with it" if self.record.exists() else "Move that away"
                raise FileExistsError(
                    f"'{self.root}' already holds a run ({', '.join(taken)}). {fix}, or choose "
                    "another folder."
                )
            if not is_new and self.agent.exists() and not self.has_checkpoint():
                raise FileNotFoundError(
                    f"'{self.root}' has a trained agent but no checkpoint, so it cannot resume."
                )
            for part in self._parts():
                remove_scratch(part)
            try:
                yield
            except BaseException:
                is_kept = self.has_checkpoint() or self.policy.exists() or self.agent.exists()
                if is_new and not is_kept:
                    self._clear()
                    # Windows removes no file that is open, as the lock's still is.
                    afterwards.callback(give_back, self.root, made)
                raise

    def save_recipe(self, recipe: Recipe) -> None:
        """Writes the record and the settings file."""
        record = {
            **FORMAT.header(),
            "agents_tk": agents_tk.__version__,
            "env": recipe.env,
            "agent": recipe.agent,
            "settings": vars(recipe.settings),
            "run": vars(recipe.run),
            "env_options": recipe.env_options,
            "info_keys": recipe.info_keys,
        } | ({"columns": recipe.columns} if recipe.columns else {})
        with replacing(self.record) as scratch:
            scratch.write_text(json.dumps(record, indent=2, default=str) + "\n", encoding="utf-8")
        config_file.write(self.settings, recipe.values())

    def recipe(self) -> Recipe:
        """Returns what the run is made from."""
        values = self._values()
        if is_own(values["agent"]):
            find_settings(values["agent"])  # A missing module is no damage to the record.
        with reading(self.record, _WAY_OUT):
            return Recipe.resolve(config_file.stored(values))

    def setup(self) -> dict[str, Any]:
        """Returns the recipe's values, and imports no module that the folder names."""
        return values if is_own((values := self._values())["agent"]) else self.recipe().values()

    def env(self) -> str:
        """Returns the name of the env that the run trained on."""
        return str(self._read()["env"])

    def tables(self) -> dict[str, Any]:
        """Returns its `env_options` and its `info_keys`, which format 1 has none of."""
        record = self._read()
        with reading(self.record, _WAY_OUT):
            return {
                "env_options": checked_options(record.get("env_options", {})),
                "info_keys": checked_info_keys(record.get("info_keys", {})),
            }

    def _values(self) -> dict[str, Any]:
        record = self._read("agent", "settings", "run")
        head = {"env": record["env"], "agent": record["agent"], "preset": False}
        return record["settings"] | record["run"] | record.get("columns", {}) | head | self.tables()

    def _read(self, *keys: str) -> dict[str, Any]:
        record = FORMAT.read(self.record, _WAY_OUT)
        with reading(self.record, _WAY_OUT):
            for key in ("env", *keys):
                if not (record[key] and isinstance(record[key], _KINDS[key])):
                    raise ValueError(f"its `{key}` is {json.dumps(record[key])}")
        return record

    def _parts(self) -> tuple[Path, ...]:
        files = self.record, self.settings, self.agent, self.log
        return *files, self.checkpoints, self.tensorboard, self.policy, self.root / address.FOLDER

    def _clear(self) -> None:
        for part in self._parts():
            shutil.rmtree(part, ignore_errors=True) if part.is_dir() else part.unlink(True)
