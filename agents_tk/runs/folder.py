"""Run folders: a trained agent with its settings, logs and exported policies."""

import contextlib
import dataclasses
import itertools
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agents_tk.files import replacing

FORMAT_VERSION = 1
DEFAULT_PARENT = Path("runs")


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
        """The agent at the end of the latest epoch."""
        return self.root / "agent.keras"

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
    def unused(cls, env: str, agent: str) -> "RunFolder":
        """Returns the first `runs/<env>-<agent>-<number>` that does not exist."""
        stem = re.sub(r"[^\w.-]+", "-", f"{env}-{agent}").strip(".-")
        paths = (DEFAULT_PARENT / f"{stem}-{number}" for number in itertools.count(1))
        return cls(next(path for path in paths if not path.exists()))

    def require_free(self) -> None:
        """Raises if starting a run here could overwrite anything."""
        if self.root.exists() and not self.root.is_dir():
            raise NotADirectoryError(f"'{self.root}' is a file. Name a folder for the run.")
        taken = [path.name for path in self._parts() if path.exists() or path.is_symlink()]
        if taken:
            raise FileExistsError(
                f"'{self.root}' already holds a run ({', '.join(taken)}). "
                "Choose another folder, or remove that one yourself."
            )

    @contextlib.contextmanager
    def claimed(self, record: dict[str, Any]) -> Iterator[None]:
        """Takes the folder for a run. A run that fails with nothing to keep gives it back."""
        self.require_free()
        existed = self.root.exists()
        self.root.mkdir(parents=True, exist_ok=True)
        # Of two processes that start at once, only one can create the file.
        self.record.touch(exist_ok=False)
        try:
            with replacing(self.record) as scratch:
                text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2)
                scratch.write_text(text + "\n", encoding="utf-8")
            yield
        except BaseException:
            if not self.agent.exists():
                shutil.rmtree(self.tensorboard, ignore_errors=True)
                self.log.unlink(missing_ok=True)
                self.record.unlink()
                if not existed and not any(self.root.iterdir()):
                    self.root.rmdir()
            raise

    def env(self) -> str:
        """Returns the name of the env that the run trained on."""
        try:
            record = json.loads(self.record.read_bytes())
            version, env = int(record["format_version"]), str(record["env"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"'{self.record}' is damaged ({error!r}). Name the env with --env."
            ) from error
        if version > FORMAT_VERSION:
            raise ValueError(
                f"'{self.root}' has run format {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade agents-tk."
            )
        return env

    def _parts(self) -> tuple[Path, ...]:
        return self.record, self.agent, self.log, self.tensorboard, self.policy
