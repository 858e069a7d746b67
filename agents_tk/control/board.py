"""What a session's threads share: its state, a bounded queue of commands, and a bounded history."""

import collections
import copy
import dataclasses
import itertools
import math
import threading
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

RUNNING, PAUSED, STOPPING = "running", "paused", "stopping"
COMPLETED, FAILED = "completed", "failed"
MOST_COMMANDS, MOST_EVENTS = 64, 1000


@dataclasses.dataclass(frozen=True)
class Result:
    """What has become of a command.

    Attributes:
        sequence: Its number, from 1, in the order of submitting.
        command: Its name.
        applied: False if it was rejected.
        reason: Why it was rejected, or None.
        value: What it has given, such as a path or scores.
        revision: The session's revision after it.
        env_steps: The agent's count at the time.
    """

    sequence: int
    command: str
    applied: bool
    reason: str | None
    value: Any
    revision: int
    env_steps: int


class Request(NamedTuple):
    """A command that waits for its turn."""

    sequence: int
    command: str
    arguments: dict[str, Any]
    expected_revision: int | None
    future: Future[Result]


class Board:
    """Any thread may submit and read. Only the training thread takes, answers and posts."""

    def __init__(self) -> None:
        self._lock = threading.Condition()
        self._queue: collections.deque[Request] = collections.deque()
        self._events: collections.deque[dict[str, Any]] = collections.deque(maxlen=MOST_EVENTS)
        self._sequences, self._event_count = itertools.count(1), 0
        self._facts: dict[str, Any] = {"state": RUNNING, "env_steps": 0, "revision": 0}

    def __getitem__(self, name: str) -> Any:
        return self._facts[name]

    def snapshot(self) -> dict[str, Any]:
        """Returns a copy of all that has been posted."""
        with self._lock:
            return copy.deepcopy(self._facts)

    def post(self, **facts: Any) -> None:
        """Replaces facts. A final state rejects the commands that are waiting."""
        with self._lock:
            is_new_state = facts.get("state", self["state"]) != self["state"]
            self._facts |= facts
            if is_new_state:
                self.note("state", state=self["state"])
            is_over = self["state"] in (COMPLETED, FAILED)
            unanswered = [self._queue.popleft() for _ in range(len(self._queue) * is_over)]
        for request in unanswered:
            self.answer(request, reason=f"Training has {self['state']}.")

    def note(self, kind: str, **details: Any) -> None:
        """Adds an event to the history, and drops the oldest from a full one."""
        with self._lock:
            when = {"time": time.time(), "env_steps": self["env_steps"]}
            self._events.append({"kind": kind, **when, **details})
            self._event_count += 1

    def events(self, cursor: int) -> dict[str, Any]:
        """Does the work of `TrainingSession.events`."""
        with self._lock:
            dropped = self._event_count - len(self._events)
            events = copy.deepcopy(list(self._events)[max(cursor - dropped, 0) :])
            return {
                "events": events,
                "cursor": self._event_count,
                "missed": max(dropped - cursor, 0),
            }

    def submit(self, command: str, arguments: dict[str, Any], revision: Any) -> Future[Result]:
        """Queues a command, or rejects it at once."""
        with self._lock:
            request = Request(next(self._sequences), command, arguments, revision, Future())
            request.future.set_running_or_notify_cancel()
            if self["state"] in (COMPLETED, FAILED):
                self.answer(request, reason=f"Training has {self['state']}.")
            elif len(self._queue) >= MOST_COMMANDS:
                self.answer(request, reason=f"{MOST_COMMANDS} commands are waiting. Try later.")
            else:
                self._queue.append(request)
                self._lock.notify()
        return request.future

    def waiting(self) -> int:
        """Returns the length of the queue."""
        return len(self._queue)

    def take(self, seconds: float) -> Request | None:
        """Returns the oldest command, if there is one within this time."""
        with self._lock:
            return self._queue.popleft() if self._lock.wait_for(self.waiting, seconds) else None

    def answer(self, request: Request, value: Any = None, reason: str | None = None) -> None:
        """Gives a command its result. With a `reason` it is rejected."""
        now = self["revision"], self["env_steps"]
        result = Result(request.sequence, request.command, reason is None, reason, value, *now)
        self.note("command", **dataclasses.asdict(result))
        request.future.set_result(result)


def plain(value: Any) -> Any:
    """Returns a value as strict JSON can hold it: a number that is not finite becomes None."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else repr(value)
