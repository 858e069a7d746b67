"""Keeping teachers' memories in a checkpoint, with the episodes that they belong to."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agents_tk.imitation.teachers import Teacher
from agents_tk.training.continuity import Continuity

MEMORIES_FILE = "teachers.npz"


class TaughtContinuity(Continuity):
    """A `Distiller`'s. Its episodes go on only where its teachers remember them."""

    def __init__(self, teachers: Sequence[Teacher]) -> None:
        super().__init__()
        self._teachers = teachers

    def save(self, folder: Path) -> None:
        super().save(folder)
        arrays: dict[str, Any] = {
            f"{number}_{index}": leaf
            for number, teacher in enumerate(self._teachers)
            for index, leaf in enumerate(teacher.memory())
        }
        if arrays:
            np.savez(folder / MEMORIES_FILE, **arrays)

    def load(self, folder: Path) -> None:
        super().load(folder)
        memories: list[list[np.ndarray]] = [[] for _ in self._teachers]
        if (folder / MEMORIES_FILE).exists():
            with np.load(folder / MEMORIES_FILE, allow_pickle=False) as file:
                for number, memory in enumerate(memories):
                    memory += [file[key] for key in file.files if key.startswith(f"{number}_")]
        # The first release kept none, and the teachers may be others by now.
        if not all(x.recall(memory) for x, memory in zip(self._teachers, memories, strict=True)):
            self.keep(None)
