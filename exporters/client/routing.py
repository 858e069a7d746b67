"""Which version a URL or a label stands for just now, and calling that very version.

A REST answer does not name its version. So every request does, and the client keeps asking which.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from exporters.client.connection import Connection, NotServed, Patience, TooLarge
from exporters.formats.routes import LIVE, label_model
from exporters.runtime.interface import Arrays, Layout

FRESH_SECONDS = 0.25
# Behind a load balancer each request may reach another replica, and not all have each version.
REPLICA_TRIES = 8
# Either server looks at its config about once a second.
_SECONDS_TO_NOTICE = 4
# Of a request and its answer together. As JSON they stay well under the embedded server's limit.
_MOST_VALUES = 2**19
_AVAILABLE, _COMING = "AVAILABLE", {"START", "LOADING"}


class Server(NamedTuple):
    """A connection, and how long to keep trying it."""

    connection: Connection
    patience: Patience

    def states(self, name: str) -> Mapping[int, str]:
        """Returns the states of a model's versions."""
        return self.patience.run(functools.partial(self.connection.states, name))

    def metadata(self, name: str, which: int | str) -> tuple[int, Mapping[str, Layout]]:
        """Returns the number and the signatures of a version."""
        return self.patience.run(functools.partial(self.connection.metadata, name, which))


class Loaded(NamedTuple):
    """The version for new episodes, or 0 if there is none, and all that can answer."""

    current: int
    versions: frozenset[int]


class Route:
    """A model on a server. `which` is one version of it, or one of TF Serving's own labels."""

    def __init__(self, server: Server, name: str, which: int | str | None = None) -> None:
        self.server, self.name, self._which = server, name, which
        self._known = -math.inf, Loaded(0, frozenset())

    @classmethod
    def of_label(cls, server: Server, name: str, label: str) -> "Route":
        """Waits a moment for a label that has only just been set."""
        with contextlib.suppress(ValueError):
            server.metadata(name, label)
            return cls(server, name, label)
        server.states(name)  # If it is the model that is unknown, this says so.
        route = cls(server, name if label == LIVE else label_model(name, label))
        started = time.monotonic()
        while True:
            states: set[str] = set()
            with contextlib.suppress(NotServed):
                states = set(server.states(route.name).values())
            if _AVAILABLE in states:
                return route
            seconds = math.inf if states & _COMING else _SECONDS_TO_NOTICE
            if time.monotonic() - started > min(seconds, server.patience.timeout):
                raise ValueError(
                    f"The server has no label {label!r} for {name!r}. Set it with `agents-tk label "
                    f"BASE {label} VERSION`. TF Serving must be polling BASE/models.config."
                )
            time.sleep(FRESH_SECONDS / 2)

    def loaded(self, afresh: bool = False) -> Loaded:
        """Asks the server, unless it has just done so."""
        asked, loaded = self._known
        if afresh or time.monotonic() - asked > FRESH_SECONDS:
            loaded = self._ask()
            self._known = time.monotonic(), loaded
        return loaded

    def version(self, number: int) -> "ServedVersion":
        """Fetches a version's signatures, to call it by."""
        return ServedVersion(self.server, self.name, number)

    def _ask(self) -> Loaded:
        if isinstance(self._which, int):
            return Loaded(self._which, frozenset([self._which]))
        try:
            named = self._which and self.server.metadata(self.name, self._which)[0]
            states = self.server.states(self.name)
        except NotServed:
            return Loaded(0, frozenset())
        versions = frozenset(number for number in states if states[number] == _AVAILABLE)
        return Loaded(named or max(versions, default=0), versions)


class ServedVersion:
    """A `Model` on a server."""

    def __init__(self, server: Server, name: str, number: int) -> None:
        self._server, self._name, self._number = server, name, number
        self.layouts = _on_any_replica(lambda: server.metadata(name, number))[1]
        self._most_values = _MOST_VALUES

    def call(self, signature: str, inputs: Arrays) -> Arrays:
        layout, rows = self.layouts[signature], len(next(iter(inputs.values())))
        tensors = [*layout.inputs.values(), *layout.outputs.values()]
        if rows == 1 or tensors[0].shape[0]:
            return self._predict(signature, inputs)
        row = sum(math.prod(size or 1 for size in x.shape[1:]) for x in tensors)
        parts, done = [], 0
        while done < rows:
            step = min(rows - done, max(1, self._most_values // row))
            try:
                some = {name: x[done : done + step] for name, x in inputs.items()}
                parts.append(self._predict(signature, some))
                done += step
            except TooLarge:
                if step == 1:
                    raise
                self._most_values = step // 2 * row
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _predict(self, signature: str, inputs: Arrays) -> Arrays:
        connection, patience = self._server
        request = self._name, self._number, signature, inputs
        found = _on_any_replica(
            lambda: patience.run(functools.partial(connection.predict, *request))
        )
        outputs = self.layouts[signature].outputs
        return {
            name: np.array(found[name if name in found else ""], tensor.dtype)
            for name, tensor in outputs.items()
        }


def _on_any_replica(ask: Callable[[], Any]) -> Any:
    for _ in range(REPLICA_TRIES - 1):
        with contextlib.suppress(NotServed):
            return ask()
    return ask()
