"""What lasts from one call of `fit` to the next, and is never saved."""

import math
from pathlib import Path
from typing import Any

import tensorflow as tf

from agents_tk.buffers import memory_limits
from agents_tk.collectors.base import Collector
from agents_tk.collectors.totals import Totals
from agents_tk.core.types import Logs, Nest
from agents_tk.envs.figures import InfoKeys
from agents_tk.training import notices
from agents_tk.training.learner import Learner
from agents_tk.training.program import Position, Program
from agents_tk.training.state import RecentEpisodes, TrainState
from agents_tk.training.timings import Timings
from exporters.formats.wrapper_stack import WrapperStack
from exporters.runtime.devices import has_gpu

# A row's reward and flags.
_OTHER_BYTES = 8


class Trainer:
    """Keeps a learner's compiled program, and its place in the envs.

    Attributes:
        state: What is saved.
        program: The latest, until something needs a new trace.
        collector: The latest to have played.
        position: Where its envs stand.
        done: The env steps of the present call of `fit`, with any that it has skipped.
        steps_to_skip: The one way to resume: env steps that the next calls of `fit` count as taken.
        loaded_first_epoch: The `first_epoch` in the weights that were loaded last.
        loaded_rates: The learning rates in that file, which only a backup goes back to.
        no_episode_ended: Whether there have been steps since the envs were reset, and no end.
        checkpoint_folders: Those that the agent has been saved to or loaded from.
        interrupted: The signal that training is to end on, or 0.
        wrappers: Those that the present call of `fit` will leave the policy with.
        info_keys: Those of the present call.
    """

    position: Position

    def __init__(self, learner: Learner, state: TrainState) -> None:
        self.learner, self.state, self.timings = learner, state, Timings()
        self.program: Program | None = None
        self.collector: Collector | None = None
        self.done = self.steps_to_skip = self.loaded_first_epoch = self.interrupted = 0
        self.loaded_rates: list[float] = []
        self.no_episode_ended = self._has_restarted = False
        self.checkpoint_folders: set[Path] = set()
        self.wrappers, self.info_keys = WrapperStack(), InfoKeys()
        self._key: tuple[Any, ...] = ()

    def prepare(self, collector: Collector, length: int) -> Program:
        """Returns the last program if it fits, as far as is known before `confirm_env`."""
        learner = self.learner
        _require_memory(learner, collector, length)
        key = (
            collector.trace_key(),
            length,
            learner.run_eagerly,
            learner.jit_compile,
            learner.optimizer,
        )
        if self.program is None or key != self._key:
            self.program, self._key = Program(learner, self.timings, collector, length), key
        return self.program

    def doubt_env(self) -> None:
        """Has the next execution see first whether a compiled env has changed."""
        if self.program:
            self.program.doubts_env = True

    def confirm_env(self) -> None:
        """Forgets a program whose compiled env has changed."""
        if self.program and not self.program.confirm_env():
            self.program = None

    def resume(self, program: Program, collector: Collector) -> bool:
        """Finds the `position` to play from. Returns whether the same envs were left there."""
        state, previous, fingerprint = self.state, self.collector, collector.fingerprint()
        saved = state.position if fingerprint == state.fingerprint else []
        program.attach(collector)
        if saved and collector.takes_over(previous):
            self.collector = collector
            return True
        if previous:
            previous.guard(False)
        self.collector, fresh = collector, program.start()
        if fingerprint and _layout(saved) == _layout(tf.nest.flatten(fresh)):
            self.stand_at(tf.nest.pack_sequence_as(fresh, list(map(tf.convert_to_tensor, saved))))
            return True
        if not self.done:  # A run that resumes is in the same env, and its logs go on.
            state.episodes = RecentEpisodes()
        state.fingerprint = fingerprint
        self._restart_at(fresh)
        return False

    def restart_if_disturbed(self, program: Program) -> None:
        """Starts an episode in every env, if someone else has played them."""
        if program.collector.is_disturbed():
            self.leave()
            self._restart_at(program.start())

    def leave(self) -> None:
        """Call this before the envs are played. If that fails, their episodes restart."""
        assert self.collector is not None
        self.collector.guard(False)
        self.state.position = []

    def stand_at(self, position: Position) -> None:
        """Remembers where the envs have come to rest."""
        assert self.collector is not None
        self.collector.guard(True)
        self.position, self.state.position = position, tf.nest.flatten(position)

    def count_episodes(self, totals: Totals, figures: Nest) -> None:
        """Takes in those that have ended since the last call, as a `Report` has them."""
        if not self.plays:
            return
        self.state.episodes.add(totals, self.info_keys, figures)
        self.no_episode_ended = (
            self.no_episode_ended or self._has_restarted
        ) and not totals.episodes
        self._has_restarted = False

    def episode_logs(self) -> Logs:
        """Returns the means over recent episodes."""
        return self.state.episodes.logs(self.info_keys) if self.plays else {}

    @property
    def plays(self) -> bool:
        """Whether the episodes are the policy's own. A dataset's say nothing of it."""
        return self.collector is None or self.collector.plays

    def _restart_at(self, position: Position) -> None:
        self.stand_at(position)
        if self.no_episode_ended and self.collector and self.collector.resets_envs:
            notices.warn(notices.NO_EPISODE_ENDED)
        self.no_episode_ended, self._has_restarted = False, True


def _require_memory(learner: Learner, collector: Collector, length: int) -> None:
    """Raises if even a low estimate of a rollout is too much. The host would just kill us."""
    if has_gpu() and collector.traceable:  # It never leaves the device, which refuses by itself.
        return
    spec, num_envs = learner.spec, collector.num_envs
    leaves = tf.nest.flatten([2 * [spec.observation, spec.action_mask], spec.action])
    row_bytes = _OTHER_BYTES + sum(math.prod(x.shape) * x.dtype.itemsize for x in leaves)
    # Python's rows are stacked into a copy.
    row_bytes *= 1 if collector.traceable else 2
    if not (learner.replays or has_gpu()):
        # The whole rollout passes through the networks at once.
        row_bytes += 4 * max(learner.settings.hidden_units, default=0)
    if (needed := num_envs * length * row_bytes) > (free := memory_limits.free_host_bytes()):
        raise ValueError(
            f"`num_envs` of {num_envs:,} with a `rollout_length` of {length:,} needs at least "
            f"{needed / 1e9:,.1f} GB of memory for a rollout, and {free / 1e9:,.1f} GB is free. "
            f"Lower them, until their product is well under {free // row_bytes:,}."
        )


def _layout(leaves: list[Any]) -> list[tuple[Any, ...]]:
    return [(tf.as_dtype(leaf.dtype), *leaf.shape) for leaf in leaves]
