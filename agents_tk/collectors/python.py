"""Collecting from envs that run in Python."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.collectors.acting import ActingStep
from agents_tk.collectors.base import Carry, Collector
from agents_tk.core.types import Nest, Outcome, PolicyStep, Rollout, Seed, Tensor, Transition
from agents_tk.envs.batches.batch import EnvBatch
from agents_tk.envs.reuse.guard import Guard, attributes
from agents_tk.envs.reuse.origins import Same
from agents_tk.envs.source import EnvSource
from agents_tk.policies.exportable import ExportablePolicy
from exporters.formats.specs import pack

_MOST_BYTES = 2**20
_STORED = Outcome._fields.index("following_step")


class PythonCollector(Collector):
    """A Python loop around the compiled acting step.

    The envs run on the calling thread, so that debuggers, Ctrl-C and OpenGL contexts work.
    `others` is the policy for the other seats of a turn-based PettingZoo env.
    """

    is_local = True

    def __init__(
        self, source: EnvSource, policy: ExportablePolicy, num_envs: int, others: object
    ) -> None:
        super().__init__(source, policy, num_envs)
        self._others = others
        self._no_figures = np.zeros((2, len(self.figure_names)), np.float32)
        self.ongoing: Ongoing | None = None

    def attach(self, length: int, acting_step: Callable[[], ActingStep]) -> None:
        self._act = acting_step()

    def takes_over(self, previous: Collector | None) -> bool:
        if previous is self:
            return self.ongoing is not None
        ongoing = previous.ongoing if isinstance(previous, PythonCollector) else None
        if not (ongoing and ongoing.goes_on_in(self.source, self.num_envs)):
            return False
        # The steps so far have not been followed for other keys.
        if ongoing.batch.figures.keys.identity() != self.source.info_keys.identity():
            return False
        self.source.claim()
        self.ongoing, self._envs = ongoing, ongoing.batch
        self.source.info_keys.seen |= self._envs.figures.keys.seen
        self._envs.figures.keys = self.source.info_keys
        return True

    def is_disturbed(self) -> bool:
        return self.source.is_disturbed() or not self.ongoing or self.ongoing.is_disturbed()

    def guard(self, is_on: bool) -> None:
        if self.ongoing:
            self.ongoing.guard(is_on)

    def set_aside(self) -> None:
        if self.ongoing and not self.ongoing.set_aside():
            self.guard(False)
            self.ongoing = None

    def start(self, seed: Seed) -> Carry:
        self.source.claim()
        self._envs = self.source.batch(self.num_envs, self._others)
        if self._envs.normalizers:
            self._envs.normalizers.write(self.policy.wrappers)
        with self._watching():
            # Room is left for each env's index, which is added to the seed.
            step = self._envs.reset(int(seed[0]) % 2**30)
        self.ongoing = Ongoing(self._envs, self.source)
        return Carry((), step, self.policy.initial_exploring_state(self.num_envs))

    def collect(self, carry: Carry, length: int, seed: Seed) -> tuple[Carry, Rollout]:
        step, state = carry.step, [np.asarray(x) for x in tf.nest.flatten(carry.policy_state)]
        rows, own = [], []
        if normalizers := self._envs.normalizers:
            normalizers.write(self.policy.wrappers)
        with self._watching():
            for noise in self._act.begin_rollout(seed):
                action, state, recorded = self._act(step, state, noise)
                outcome = self._envs.step(action)
                rows.append((step, outcome[:_STORED], tuple(recorded)))
                own.append(outcome.own_reward)
                step = outcome.following_step
        if normalizers:
            self.policy.wrappers = normalizers.read().carrying(self.policy.wrappers)
        if watch := self._envs.watch:
            self.policy.wrappers = self.policy.wrappers.with_changes(watch.changes()).watched()

        layout = step, outcome[:_STORED], self._act.recorded
        # Most of the time that it takes to make a small tensor would go to choosing its device.
        with tf.device("CPU:0"):
            steps, outcomes, (actions, extras) = pack(layout, map(tf.constant, _columns(rows)))
            state_after = pack(carry.policy_state, map(tf.constant, state))
            # Never absent, since one trace of learning serves every Python env.
            own_rewards = tf.constant(np.array(own)) if len(own[0]) else outcomes[0]
        transitions = Transition.of(
            steps, PolicyStep(actions, (), extras), Outcome._make((*outcomes, (), (), ()))
        )
        rollout = Rollout(
            transitions, carry.policy_state, own_rewards=own_rewards, figures=self._figures()
        )
        return Carry((), step, state_after), rollout

    def _figures(self) -> Tensor:
        if not (episodes := self._envs.figures.take()):
            return self._no_figures
        is_given = ~np.isnan(rows := episodes[1])
        return np.array([rows.sum(0, where=is_given), is_given.sum(0)], np.float32)

    def _watching(self) -> contextlib.AbstractContextManager[None]:
        return self._envs.watch.watching() if self._envs.watch else contextlib.nullcontext()


def _columns(rows: Sequence[Nest]) -> Iterator[np.ndarray]:
    """Stacks nests, and yields the leaves. Flattening each row would take far longer."""
    if isinstance(rows[0], dict | tuple):
        for key in sorted(rows[0]) if isinstance(rows[0], dict) else range(len(rows[0])):
            yield from _columns([row[key] for row in rows])
    else:
        yield np.array(rows)


class Ongoing:
    """The episodes in progress in a batch, which the next `fit` goes on with if it safely can."""

    def __init__(self, batch: EnvBatch, source: EnvSource) -> None:
        self.batch, self._origins = batch, source.origins(batch.num_envs)
        self._layers = source.layers
        self._guard: Guard | None = None

    def guard(self, is_on: bool) -> None:
        """Guards the envs for as long as they stand still."""
        if self._guard:
            self._guard.release()
        self._guard = Guard(self._layers()) if is_on else None
        self._attributes: dict[int, dict[str, Any]] = {}

    def is_disturbed(self) -> bool:
        """Whether the envs may have moved since they came to rest."""
        return self._guard is None or self._guard.is_tripped()

    def set_aside(self) -> bool:
        """Notes how `fit` leaves the envs. Returns whether a later call could go on with them."""
        if None in self._origins or self.is_disturbed():
            return False
        self._attributes = self._attributes or self._read_attributes()
        return bool(self._guard and self._guard.is_complete)

    def goes_on_in(self, source: EnvSource, num_envs: int) -> bool:
        """Whether these are the envs of a new call, as the last one left them.

        An attribute that the user has set, such as a level or a table, may not suit the episode.
        Attributes also show the calls of a method that was looked up before it was guarded.
        """
        if self.is_disturbed() or self._origins != source.origins(num_envs):
            return False
        return self._attributes == self._read_attributes()

    def _read_attributes(self) -> dict[int, dict[str, Any]]:
        return {
            # A wrapper keeps its `spec` once that has been read.
            id(layer): {k: _mark(x) for k, x in attributes(layer).items() if k != "_cached_spec"}
            for layer in self._layers()
        }


def _mark(value: Any) -> Any:
    """Returns what is equal for as long as an attribute is not set, or its array written to."""
    if type(value) in (int, float, str):
        return repr(value)
    is_small = isinstance(value, np.ndarray) and value.nbytes <= _MOST_BYTES
    return Same(value), value.tobytes() if is_small else None
