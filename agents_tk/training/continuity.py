"""What an agent keeps between calls of `fit`, so that each continues the one before."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.envs.source import EnvSource
from agents_tk.envs.tensor_env import TensorEnv
from agents_tk.training.episodes import RecentEpisodes
from agents_tk.training.program import Position, Program

POSITION_FILE = "position.npz"


class Continuity:
    """A plain object, so that Keras counts none of this among the weights."""

    def __init__(self) -> None:
        self.episodes = RecentEpisodes()
        self._program: Program | None = None
        self._program_key: tuple[Any, ...] = ()
        self._env_fingerprint = ""
        self._position: list[Any] = []

    def forget_program(self, agent: Any) -> None:
        """Makes the next `fit` trace anew, and lets go of all that the old trace held."""
        self._program, self._program_key = None, ()
        vars(agent)["train_function"] = None

    def program(self, agent: Any, source: EnvSource, num_envs: int, rollout_length: int) -> Program:
        """Returns the last program if it is sure to fit, since compiling takes seconds."""
        # A compiled env is part of the program, and a user's may have changed in any way.
        env_key = (source.built_in or object()) if isinstance(source.env, TensorEnv) else None
        modes = agent.run_eagerly, agent.jit_compile
        key = (env_key, num_envs, rollout_length, modes, agent.optimizer)
        if self._program is None or key != self._program_key:
            self._program = Program(agent, source, num_envs, rollout_length)
            self._program_key = key
            # Some callbacks read it. Set in the usual way, TensorFlow would track it for good.
            vars(agent)["train_function"] = self._program.train_function
        return self._program

    def resume(self, source: EnvSource, fresh: Position) -> Position | None:
        """Returns the kept position if it belongs to this compiled env and batch size."""
        fingerprint = source.fingerprint() if isinstance(source.env, TensorEnv) else ""
        same_env = fingerprint == self._env_fingerprint
        if same_env and _layout(self._position) == _layout(tf.nest.flatten(fresh)):
            return tf.nest.pack_sequence_as(fresh, list(map(tf.convert_to_tensor, self._position)))
        self.episodes = RecentEpisodes()
        self._env_fingerprint, self._position = fingerprint, []
        return None

    def keep(self, position: Position | None) -> None:
        """Remembers where a compiled env stands. A Python env's state is out of reach."""
        if self._env_fingerprint:
            self._position = [] if position is None else tf.nest.flatten(position)

    def save(self, folder: Path) -> None:
        """Writes the position, if there is one."""
        if self._position:
            np.savez(folder / POSITION_FILE, np.array(self._env_fingerprint), *self._position)

    def load(self, folder: Path) -> None:
        """Reads what `save` wrote."""
        if (folder / POSITION_FILE).exists():
            with np.load(folder / POSITION_FILE, allow_pickle=False) as file:
                fingerprint, *self._position = (file[f"arr_{i}"] for i in range(len(file.files)))
            self._env_fingerprint = str(fingerprint)


def _layout(leaves: list[Any]) -> list[tuple[Any, ...]]:
    return [(tf.as_dtype(leaf.dtype), *leaf.shape) for leaf in leaves]
