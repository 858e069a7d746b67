"""Where training's time goes."""

import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from exporters.runtime.devices import has_gpu

COLLECTING, LEARNING, FUSED = "collecting", "learning", "fused"
COMPILING, HOST, PAUSED = "compiling", "host", "paused"


class Timings:
    """A stopwatch whose every moment counts for one kind of work: the innermost."""

    def __init__(self) -> None:
        self.seconds: collections.defaultdict[str, float] = collections.defaultdict(float)
        self._kind: str | None = None
        self._since = 0.0

    @contextlib.contextmanager
    def spent_on(self, kind: str) -> Iterator[None]:
        """Counts the time inside the block."""
        outer = self._switch(kind)
        try:
            yield
        finally:
            self._switch(outer)

    def report(self) -> dict[str, Any]:
        """Returns seconds by kind. No clock runs inside XLA, so with fused time two are None."""
        self._switch(self._kind)
        kinds = COLLECTING, LEARNING, FUSED, HOST, COMPILING, PAUSED
        result: dict[str, Any] = {kind: self.seconds[kind] for kind in kinds}
        if result[FUSED]:
            result[COLLECTING] = result[LEARNING] = None
        if has_gpu():
            memory = tf.config.experimental.get_memory_info("GPU:0")
            result |= {"device_bytes": memory["current"], "peak_device_bytes": memory["peak"]}
        return result

    def _switch(self, kind: str | None) -> str | None:
        now, before = time.perf_counter(), self._kind
        if before:
            self.seconds[before] += now - self._since
        self._kind, self._since = kind, now
        return before
