"""A run's CSV and TensorBoard logs, which always agree with the checkpoint that it went on from."""

import csv
import shutil
import warnings
from typing import Any, TextIO

import tensorflow as tf

from agents_tk.checkpoints.manager import CheckpointManager
from agents_tk.core.callback import FitCallback
from agents_tk.core.types import Logs
from agents_tk.runs.folder import RunFolder
from exporters.formats.staging import replacing


class RunLog(FitCallback):
    """The rows travel in the checkpoints. Both logs are written anew from them after any break."""

    def __init__(self, folder: RunFolder, checkpoints: CheckpointManager) -> None:
        super().__init__()
        self._folder, self._checkpoints = folder, checkpoints
        self._columns: list[str] = []
        self._board: Any = None

    @property
    def _rows(self) -> list[Logs]:
        return self._checkpoints.metadata.setdefault("log", [])

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._write()

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        rate = self.model.list_parameters().get("learning_rate")  # A linear bandit has none.
        head = {"epoch": len(self._rows), "env_steps": int(logs["env_steps"])}
        rates = {"learning_rate": rate["value"]} | self.model.annealing_logs() if rate else {}
        self._rows.append(head | logs | head | rates)
        self._write()

    def on_fit_exit(self, error: BaseException | None) -> None:
        self._board = None

    def _write(self) -> None:
        try:
            if self._board and self._rows[-1].keys() <= set(self._columns):
                with self._folder.log.open("a", encoding="utf-8", newline="") as file:
                    self._add(file, self._rows[-1:])
            else:
                self._rewrite()
        except (OSError, tf.errors.OpError) as error:
            self._board = None
            warnings.warn(f"'{self._folder.log}' will be written later: {error}", stacklevel=2)

    def _rewrite(self) -> None:
        self._board = None
        shutil.rmtree(self._folder.tensorboard, ignore_errors=True)
        if not self._rows:
            self._folder.log.unlink(missing_ok=True)
            return
        # Losses have their columns from the start, which stay empty through a warm-up.
        first = [
            "epoch",
            "env_steps",
            *["episode_return", "episode_length"] * ("episode_length" in self._rows[0]),
        ]
        first += [*self.model.trainer.info_keys.names[:-1], *self.model.log_names()]
        self._columns = list({name: None for row in (first, *self._rows) for name in row})
        self._board = tf.summary.create_file_writer(str(self._folder.tensorboard))
        with (
            replacing(self._folder.log) as scratch,
            scratch.open("w", encoding="utf-8", newline="") as file,
        ):
            csv.writer(file).writerow(self._columns)
            self._add(file, self._rows)

    def _add(self, file: TextIO, rows: list[Logs]) -> None:
        csv.DictWriter(file, self._columns).writerows(rows)
        with self._board.as_default():
            for row in rows:
                for name in row.keys() - {"epoch", "env_steps"}:
                    tf.summary.scalar(name, row[name], row["env_steps"])
        self._board.flush()
