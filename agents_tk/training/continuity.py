"""What an agent keeps between calls of `fit`, so that each continues the one before."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.collectors.selfplay.arena import Arena
from agents_tk.collectors.selfplay.pool import Pool
from agents_tk.collectors.totals import Totals
from agents_tk.envs.batches.batch import EnvBatch
from agents_tk.envs.source import EnvSource
from agents_tk.training.episodes import RecentEpisodes
from agents_tk.training.ongoing import Ongoing
from agents_tk.training.plan import UpdateLogs
from agents_tk.training.program import Position, Program
from agents_tk.training.timings import Timings
from exporters.formats.wrapper_stack import WrapperStack

POSITION_FILE, POOL_FILE = "position.npz", "pool.npz"


class Continuity:
    """A plain object, so that Keras counts none of this among the weights.

    Attributes:
        done: The env steps of the present call of `fit`, with any that came before a restart.
        restored: Env steps that a callback has restored, which the next calls of `fit` skip.
        epochs: How many have ended, in all calls.
        first_epoch: The number of the first epoch of the latest call.
        loaded_first_epoch: That of the call which saved the weights that were loaded last.
        loaded_rates: The learning rates in that file, which only a backup goes back to.
        num_envs: The latest number of envs that the env did not dictate.
        no_episode_ended: Whether there have been steps since the envs were reset, and no end.
        changed: The first value of each setting that has been changed since the agent was made.
        checkpoint_folders: Those that the agent has been saved to or loaded from.
        pool: Its opponents in self-play.
        arena: Where it plays them.
        interrupted: The signal that training is to end on, or 0.
        wrappers: Those that the present call of `fit` will leave its policy with.
    """

    def __init__(self) -> None:
        self.episodes = RecentEpisodes()
        self.update_logs: UpdateLogs | None = None
        self.timings = Timings()
        self.pool = Pool()
        self.wrappers = WrapperStack()
        self.arena: Arena | None = None
        self.epochs = self.first_epoch = self.loaded_first_epoch = 0
        self.loaded_rates: list[float] = []
        self.num_envs: int | None = None
        self.no_episode_ended = False
        self.done = self.restored = self.interrupted = 0
        self.changed: dict[str, Any] = {}
        self.checkpoint_folders: set[Path] = set()
        self._program: Program | None = None
        self._program_key: tuple[Any, ...] = ()
        self._env_fingerprint = ""
        self._position: list[Any] = []
        self._ongoing: Ongoing | None = None

    def forget_program(self, agent: Any) -> None:
        """Makes the next `fit` trace anew, and lets go of all that the old trace held."""
        self._program, self._program_key = None, ()
        vars(agent)["train_function"] = None

    def is_current(self, program: Program) -> bool:
        """Whether nothing has happened since that needs a new trace."""
        return program is self._program

    def doubt_env(self) -> None:
        """Has the next execution see first whether a compiled env has changed."""
        if self._program:
            self._program.doubts_env = True

    def confirm_env(self, agent: Any, source: EnvSource) -> None:
        """Forgets a program whose compiled env has changed."""
        if self._program and not _fixed_env(source) and not self._program.confirm_env(source):
            self.forget_program(agent)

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
        """Returns the last program if it fits, as far as is known before `confirm_env`."""
        env_key = (_fixed_env(source), source.spec) if source.is_compiled else None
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

    def resume(self, program: Program, source: EnvSource, num_envs: int) -> tuple[Position, bool]:
        """Returns where to play from, and whether that is where the same envs were left."""
        ongoing = self._ongoing
        if ongoing and ongoing.position and ongoing.goes_on_in(source, num_envs):
            source.claim()
            program.collect_from(ongoing.batch)
            return ongoing.position, True
        fresh = self.restart(program, source)
        fingerprint = source.fingerprint() if source.is_compiled else ""
        same_env = fingerprint == self._env_fingerprint
        if same_env and _layout(self._position) == _layout(tf.nest.flatten(fresh)):
            leaves = list(map(tf.convert_to_tensor, self._position))
            return tf.nest.pack_sequence_as(fresh, leaves), True
        if not self.done:  # A run that resumes is in the same env, and its logs go on.
            self.episodes = RecentEpisodes()
        self._env_fingerprint, self._position = fingerprint, []
        return fresh, False

    def restart(self, program: Program, source: EnvSource) -> Position:
        """Starts an episode in every env."""
        self._drop_ongoing()
        fresh = program.start(source)
        if isinstance(program.envs, EnvBatch):
            self._ongoing = Ongoing(program.envs, source, fresh)
        return fresh

    def is_disturbed(self) -> bool:
        """Whether Python envs no longer stand where training left them."""
        return bool(self._ongoing and self._ongoing.is_disturbed())

    def keep(self, position: Position | None) -> None:
        """Remembers where the envs stand. After None, their episodes restart."""
        if self._ongoing:
            self._ongoing.keep(position)
        if self._env_fingerprint:
            self._position = [] if position is None else tf.nest.flatten(position)

    def set_aside(self) -> None:
        """Call this when `fit` has let go of its envs."""
        if self._ongoing and not self._ongoing.set_aside():
            self._drop_ongoing()

    def save(self, folder: Path) -> None:
        """Writes the position and the pool, if there are any."""
        if self.pool.snapshots:
            self.pool.save(folder / POOL_FILE)
        if self._position:
            np.savez(folder / POSITION_FILE, np.array(self._env_fingerprint), *self._position)

    def load(self, folder: Path) -> None:
        """Reads what `save` wrote."""
        self.keep(None)
        self.no_episode_ended = False
        self.pool = Pool.load(folder / POOL_FILE) if (folder / POOL_FILE).exists() else Pool()
        if (folder / POSITION_FILE).exists():
            with np.load(folder / POSITION_FILE, allow_pickle=False) as file:
                fingerprint, *self._position = (file[f"arr_{i}"] for i in range(len(file.files)))
            self._env_fingerprint = str(fingerprint)

    def log_state(self) -> dict[str, Any]:
        """Returns what the next logs depend on, as plain values."""
        updates = self.update_logs and dataclasses.asdict(self.update_logs)
        return {"episodes": list(self.episodes.totals), "updates": updates}

    def set_log_state(self, state: dict[str, Any]) -> None:
        """Undoes `log_state`."""
        self.episodes = RecentEpisodes()
        self.episodes.totals.extend(map(Totals._make, state["episodes"]))
        self.update_logs = state["updates"] and UpdateLogs(**state["updates"])

    def _drop_ongoing(self) -> None:
        if self._ongoing:
            self._ongoing.keep(None)
        self._ongoing = None


def _fixed_env(source: EnvSource) -> Any:
    """Returns the name of a built-in env, or a league's arena. Nobody can change those."""
    return source.given if isinstance(source.given, Arena) else source.built_in


def _layout(leaves: list[Any]) -> list[tuple[Any, ...]]:
    return [(tf.as_dtype(leaf.dtype), *leaf.shape) for leaf in leaves]
