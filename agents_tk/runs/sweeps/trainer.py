"""One trial's process, and what it has logged and said."""

import csv
import math
import os
import subprocess
import sys
from collections.abc import Sequence

from agents_tk.runs import config_file
from agents_tk.runs.children import Child
from agents_tk.runs.folder import RunFolder
from agents_tk.runs.recipe import Recipe

SETTINGS, OUTPUT = "trial.toml", "output.txt"
DIVERGED = "Training has diverged"
_TAIL_BYTES = 2**16


class Trainer(Child):
    """`agents-tk train`, which begins the trial or goes on with it."""

    def __init__(self, run: RunFolder, recipe: Recipe, flags: Sequence[str]) -> None:
        self._log, self._output, self._monitor = run.log, run.root / OUTPUT, recipe.run.monitored()
        config_file.write(settings := run.root / SETTINGS, recipe.values())
        self._output.unlink(missing_ok=True)  # In a folder that was sent, it may be a link.
        with self._output.open("xb") as output:
            super().__init__(
                *("train", "--resume", f"--config={settings}", f"--out={run.root.absolute()}"),
                *flags,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
            )

    def scores(self) -> list[tuple[int, float]]:
        """Returns the env steps and the monitor of each epoch so far that has logged it."""
        try:
            text = self._log.read_text("utf-8", errors="replace")
        except (FileNotFoundError, PermissionError):  # Windows refuses while it is replaced.
            return []
        # The last line may be half written.
        rows = csv.DictReader(text.split("\n")[:-1])
        return [
            (int(x["env_steps"]), float(x[self._monitor])) for x in rows if x.get(self._monitor)
        ]

    def failure(self, status: int) -> str:
        """Says why a process that has ended gives no score, or nothing if it gives one."""
        if status:
            errors = [x for x in self.output().splitlines() if x.startswith("error: ")]
            if errors and status < 128:
                return errors[-1].removeprefix("error: ")
            if status > 128 and sys.platform != "win32":
                hint = ", as happens when memory runs out" * (status == 128 + 9)
                return f"Its process was ended by signal {status - 128}{hint}."
            last = self.output().strip().rpartition("\n")[2][:300]
            return f"Its process has ended with status {status}, after: {last}"
        if not (scores := self.scores()):
            return (
                f"It has logged no `{self._monitor}`. Train for more `steps`, or monitor another."
            )
        if not math.isfinite(last_score := scores[-1][1]):
            return f"Its last `{self._monitor}` is {last_score}."
        return ""

    def output(self) -> str:
        """Returns the end of what it has printed."""
        with self._output.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return file.read().decode(errors="replace")
