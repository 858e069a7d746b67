"""Where the simulators' threads leave batches, and the training thread leaves policies."""

import collections
import contextlib
import dataclasses
import logging
import math
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from agents_tk.core.specs import EnvSpec
from agents_tk.core.types import Logs
from agents_tk.external.batch import Arrays, Batch
from agents_tk.external.hello import Hello
from agents_tk.external.opened import NobodyCame
from agents_tk_client.wire import Kind, Message, WireError

POLL_SECONDS = 0.1
# No return or memory reaches past the end of a piece of an episode.
SHORTEST_PIECE = 16


class Source(Protocol):
    """A policy in training, as simulators need it."""

    policy: Any
    state_sizes: Sequence[int]

    def snapshot(self) -> Any:
        """Returns its present weights."""

    def describe(self, weights: Any, formats: Sequence[str], is_first: bool) -> Message:
        """Returns those weights in the first form that it can, or raises a `WireError`."""


class Offer(NamedTuple):
    """One version of the policy."""

    version: int
    weights: Any


@dataclasses.dataclass(eq=False)
class Guest:
    """A connection. Once it has an `ending`, it is told that and nothing else."""

    name: str
    connection: socket.socket
    hello: Hello | None = None
    waits: bool = False
    reply: Message | None = None
    ending: Message | None = None
    dropped_steps: int = 0
    advice: set[str] = dataclasses.field(default_factory=set)
    offers: list[Offer] = dataclasses.field(default_factory=list)
    unfinished: dict[int, tuple[float, int]] = dataclasses.field(default_factory=dict)


class Exchange:
    """Guests are answered only while less than a rollout is queued, which bounds the queue.

    Attributes:
        spec: What every guest must match, once it is known.
        is_stop_asked: Whether training is to end once the queue has no whole rollout.
    """

    def __init__(self, max_lag: int) -> None:
        self.spec: EnvSpec | None = None
        self.is_stop_asked = False
        self._max_lag, self._drops_stale = max_lag, False
        self._changed = threading.Condition()
        self._guests: list[Guest] = []
        self._queue: collections.deque[tuple[Batch, Offer]] = collections.deque()
        self._queued = self._read = self._version = self._stale_steps = 0
        self._source: Source | None = None
        self._offer: Offer | None = None
        self._lag = 0.0

    # These run on a guest's thread.

    def join(self, guest: Guest, hello: Hello) -> None:
        """Has a guest wait for its first policy."""
        with self._changed:
            guest.hello, guest.waits = hello, True
            self._guests.append(guest)
            self._refuse_misfits()

    def leave(self, guest: Guest) -> None:
        """Forgets a guest, but not its batches."""
        with self._changed:
            self._guests = [other for other in self._guests if other is not guest]
            self._changed.notify_all()

    def hand_in(self, guest: Guest, arrays: Mapping[str, np.ndarray]) -> None:
        """Queues a batch, drops it as stale, or raises. A queued one is never dropped."""
        assert self.spec is not None
        assert self._source is not None
        batch = Batch(arrays, self.spec, self._source.state_sizes)
        offer = next((x for x in guest.offers if x.version == batch.version), None)
        if not (offer or batch.version < guest.offers[0].version):
            raise WireError(
                "batch",
                f"`policy_version` is {batch.version}, which this client was never sent. Its "
                f"latest is {guest.offers[-1].version}.",
            )
        batch.follow(guest.unfinished)
        with self._changed:
            is_old = not offer or self._version - batch.version > self._max_lag
            is_stale = self._drops_stale and is_old
            guest.dropped_steps, guest.waits = batch.steps * is_stale, True
            self._stale_steps += guest.dropped_steps
            if not (is_stale or guest.ending):
                self._queue.append((batch, offer or guest.offers[0]))
                self._queued += batch.steps
            self._changed.notify_all()
        if is_stale:
            _advise(guest, "plays too slowly, and has steps dropped. Raise `max_lag`.")

    def await_reply(self, guest: Guest, seconds: float) -> Message | None:
        """Returns the guest's reply or ending, if there is one within this time."""
        with self._changed:
            message = self._changed.wait_for(lambda: guest.ending or guest.reply, seconds)
            guest.reply = None
        return message

    def ask_to_stop(self) -> None:
        """Has training end."""
        with self._changed:
            self.is_stop_asked = True
            self._changed.notify_all()

    # These run on the training thread.

    def first_hello(self, check: Callable[[Hello], object] | None = None) -> Hello:
        """Waits for a guest that passes `check`, whose spec becomes the one to match."""
        while not self.is_stop_asked:
            with self._changed:
                guests = self._changed.wait_for(self._active, POLL_SECONDS)
            for guest in guests[:1]:
                assert guest.hello is not None
                try:
                    if check:
                        check(guest.hello)
                except (MemoryError, RecursionError, TypeError, ValueError) as error:
                    self.dismiss(guest, WireError("settings", str(error)).as_message())
                except WireError as error:
                    self.dismiss(guest, error.as_message())
                else:
                    self.expect(self.spec or guest.hello.spec)
                    return guest.hello
        raise NobodyCame("The trainer was stopped before any simulator had joined.")

    def expect(self, spec: EnvSpec) -> None:
        """Refuses every guest that does not match, now or later."""
        with self._changed:
            self.spec = spec
            self._refuse_misfits()

    def begin(self, source: Source, least_version: int, drops_stale: bool) -> None:
        """Offers this policy from now on."""
        with self._changed:
            if self._source and self._source.policy is not source.policy:
                self._queue.clear()
                self._queued = self._read = self._stale_steps = 0
            self._version = max(least_version, self._version + bool(self._source))
            self._source, self._drops_stale, self._offer = source, drops_stale, None

    def wait(self, length: int) -> int:
        """Returns how many rollouts are queued. With none, it answers guests, or waits a moment."""

        def waiting() -> list[Guest]:
            return [guest for guest in self._active() if guest.waits]

        with self._changed:
            self._changed.wait_for(lambda: self._queued >= length or waiting(), POLL_SECONDS)
            guests = [] if self._queued >= length or self.is_stop_asked else waiting()
            wanted = min(math.ceil(length / max(len(self._active()), 1)), length - self._queued)
        # With the lock free, since converting a model takes seconds, and heartbeats must go on.
        for guest in guests:
            try:
                reply = self._compose(guest, wanted, length)
            except WireError as error:
                self.dismiss(guest, error.as_message())
                continue
            with self._changed:
                guest.reply, guest.waits = reply, False
                self._changed.notify_all()
        return self._queued // length

    def take(self, length: int) -> list[tuple[Arrays, Offer]]:
        """Returns the oldest steps, in stretches that each have one policy behind them."""
        stretches, lag = [], 0
        with self._changed:
            self._queued, left = self._queued - length, length
            while left:
                batch, offer = self._queue[0]
                count = min(left, batch.steps - self._read)
                stretches.append((batch.rows(self._read, self._read + count), offer))
                lag += count * (self._version - batch.version)
                self._read, left = (self._read + count) % batch.steps, left - count
                if not self._read:
                    self._queue.popleft()
            self._version, self._offer, self._lag = self._version + 1, None, lag / length
        return stretches

    def logs(self) -> Logs:
        """Returns the figures for `fit`."""
        counts = {"clients": len(self._active()), "stale_steps": self._stale_steps}
        return counts | {"policy_lag": self._lag}

    def end(self, ending: Message) -> None:
        """Dismisses every guest, and gives their threads a moment to say so."""
        with self._changed:
            for guest in (guests := list(self._guests)):
                self.dismiss(guest, ending)
            self.is_stop_asked = False
            self._changed.wait_for(lambda: not set(guests) & set(self._guests), 2)

    def dismiss(self, guest: Guest, ending: Message) -> None:
        """Gives a guest its ending, and wakes its thread."""
        with self._changed, contextlib.suppress(OSError):
            guest.ending = guest.ending or ending
            self._changed.notify_all()
            guest.connection.shutdown(socket.SHUT_RD)

    def _active(self) -> list[Guest]:
        return [guest for guest in self._guests if not guest.ending]

    def _refuse_misfits(self) -> None:
        for guest in self._active():
            try:
                if self.spec and guest.hello and not guest.offers:
                    guest.hello.require_match(self.spec)
            except WireError as error:
                self.dismiss(guest, error.as_message())
        self._changed.notify_all()

    def _compose(self, guest: Guest, wanted: int, length: int) -> Message:
        assert self._source is not None
        assert guest.hello is not None
        offer = self._offer = self._offer or Offer(self._version, self._source.snapshot())
        policy = Message(Kind.SUCCESS)
        if not guest.offers or guest.offers[-1] is not offer:
            formats = guest.hello.policy_formats
            policy = self._source.describe(offer.weights, formats, is_first=not guest.offers)
            guest.hello.require_features(policy)
            guest.offers = [*guest.offers, offer][-self._max_lag - 1 :]
        least = SHORTEST_PIECE * len(guest.unfinished)
        if not self._drops_stale:
            wanted = max(wanted, least)
        elif length < least:
            _advise(
                guest, f"has its episodes cut into short pieces. Set `rollout_length` to {least}."
            )
        counts = {
            "policy_version": offer.version,
            "steps_wanted": wanted,
            "dropped_steps": guest.dropped_steps,
        }
        arrays = {name: np.array(count, np.int64) for name, count in counts.items()}
        return policy._replace(arrays={**arrays, **policy.arrays})


def _advise(guest: Guest, problem: str) -> None:
    if (topic := problem.split()[0]) not in guest.advice:
        guest.advice.add(topic)
        logging.getLogger("agents_tk").warning("%s %s", guest.name, problem)
