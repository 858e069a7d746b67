"""What an agent keeps between calls of `fit`, so that each continues the one before."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.collectors.totals import Totals
from agents_tk.envs.source import EnvSource
from agents_tk.training.arena import Arena
from agents_tk.training.episodes import RecentEpisodes
from agents_tk.training.plan import UpdateLogs
from agents_tk.training.pool import Pool
from agents_tk.training.program import Position, Program
from agents_tk.training.timings import Timings
from exporters.wrapper_stack import WrapperStack

POSITION_FILE, POOL_FILE = "position.npz", "pool.npz"


class Continuity:
    """A plain object, so that Keras counts none of this among the weights.

    Attributes:
        done: The env steps of the present call of `fit`, with any that came before a restart.
        restored: Env steps that a callback has restored, which the next calls of `fit` skip.
        changed: The first value of each setting that has been changed since the agent was made.
        checkpoint_folders: Those that the agent has been saved to or loaded from.
        pool: Its opponents in self-play.
        arena: The name of the built-in game that it last played, and its arena for that.
        interrupted: The signal that training is to end on, or 0.
        wrappers: Those that the present call of `fit` will leave its policy with.
    """

    def __init__(self) -> None:
        self.episodes = RecentEpisodes()
        self.update_logs: UpdateLogs | None = None
        self.timings = Timings()
        self.pool = Pool()
        self.wrappers = WrapperStack()
        self.arena: tuple[str | None, Any] = None, None
        self.done = self.restored = self.interrupted = 0
        self.changed: dict[str, Any] = {}
        self.checkpoint_folders: set[Path] = set()
        self._program: Program | None = None
        self._program_key: tuple[Any, ...] = ()
        self._env_fingerprint = ""
        self._position: list[Any] = []

    def forget_program(self, agent: Any) -> None:
        """Makes the next `fit` trace anew, and lets go of all that the old trace held."""
        self._program, self._program_key = None, ()
        vars(agent)["train_function"] = None

    def is_current(self, program: Program) -> bool:
        """Whether nothing has happened since that needs a new trace."""
        return program is self._program

    def start_up(self) -> dict[str, Any]:
        """Returns whether the program is fused, and its times. Without one there is nothing."""
        if not (program := self._program):
            return {}
        return {"is_fused": program.is_fused, "why_not_fused": program.place, **program.start_up}

    def measure_collecting(self) -> None:
        """Finds how a fused program's time divides, once."""
        if self._program:
            self._program.measure_collecting()

    def program(self, agent: Any, source: EnvSource, num_envs: int, rollout_length: int) -> Program:
        """Returns the last program if it is sure to fit, since compiling takes seconds."""
        # A compiled env is part of the program, and a user's may have changed in any way.
        env_key = (source.built_in or object()) if source.is_compiled else None
        env_key = source.env if isinstance(source.env, Arena) else env_key
        modes = agent.run_eagerly, agent.jit_compile
        key = (
            env_key,
            source.is_outside,
            type(source.crew),
            num_envs,
            rollout_length,
            modes,
            agent.optimizer,
        )
        if self._program is None or key != self._program_key:
            self._program = Program(agent, source, num_envs, rollout_length)
            self._program_key = key
            # Some callbacks read it. Set in the usual way, TensorFlow would track it for good.
            vars(agent)["train_function"] = self._program.train_function
        return self._program

    def resume(self, source: EnvSource, fresh: Position) -> Position | None:
        """Returns the kept position if it belongs to this compiled env and batch size."""
        fingerprint = source.fingerprint() if source.is_compiled else ""
        same_env = fingerprint == self._env_fingerprint
        if same_env and _layout(self._position) == _layout(tf.nest.flatten(fresh)):
            return tf.nest.pack_sequence_as(fresh, list(map(tf.convert_to_tensor, self._position)))
        if not self.done:  # A run that resumes is in the same env, and its logs go on.
            self.episodes = RecentEpisodes()
        self._env_fingerprint, self._position = fingerprint, []
        return None

    def keep(self, position: Position | None) -> None:
        """Remembers where a compiled env stands. A Python env's state is out of reach."""
        if self._env_fingerprint:
            self._position = [] if position is None else tf.nest.flatten(position)

    def save(self, folder: Path) -> None:
        """Writes the position and the pool, if there are any."""
        if self.pool.snapshots:
            self.pool.save(folder / POOL_FILE)
        if self._position:
            np.savez(folder / POSITION_FILE, np.array(self._env_fingerprint), *self._position)

    def load(self, folder: Path) -> None:
        """Reads what `save` wrote."""
        self.pool = Pool.load(folder / POOL_FILE) if (folder / POOL_FILE).exists() else Pool()
        if (folder / POSITION_FILE).exists():
            with np.load(folder / POSITION_FILE, allow_pickle=False) as file:
                fingerprint, *self._position = (file[f"arr_{i}"] for i in range(len(file.files)))
            self._env_fingerprint = str(fingerprint)
        else:
            self._position = []

    def log_state(self) -> dict[str, Any]:
        """Returns what the next logs depend on, as plain values."""
        updates = self.update_logs and dataclasses.asdict(self.update_logs)
        return {"episodes": list(self.episodes.totals), "updates": updates}

    def set_log_state(self, state: dict[str, Any]) -> None:
        """Undoes `log_state`."""
        self.episodes = RecentEpisodes()
        self.episodes.totals.extend(map(Totals._make, state["episodes"]))
        self.update_logs = state["updates"] and UpdateLogs(**state["updates"])


def _layout(leaves: list[Any]) -> list[tuple[Any, ...]]:
    return [(tf.as_dtype(leaf.dtype), *leaf.shape) for leaf in leaves]
