"""Counts and latencies of requests, under TF Serving's names, in Prometheus's text format."""

import bisect
import collections
import itertools
import json
import threading
from collections.abc import Iterator, Mapping

_COUNT, _LATENCY = ":tensorflow:serving:request_count", ":tensorflow:serving:request_latency"
_BY_VERSION, _LIVE = "agents_tk_version_request_count", "agents_tk_live_version"
# TF Serving's, in microseconds.
_LIMITS = [10 * 1.8**power for power in range(33)]
_APIS = {"REST": "predict", "GRPC": "Predict"}

Labels = tuple[tuple[str, object], ...]


class Metrics:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[str, dict[Labels, int]] = collections.defaultdict(collections.Counter)
        self._buckets: dict[Labels, list[int]] = {}
        self._sums: dict[Labels, float] = collections.defaultdict(float)

    def add(self, name: str, entrypoint: str, status: str, version: int, seconds: float) -> None:
        """Counts a predict request. As in TF Serving, only one that succeeds has a latency."""
        model = ("model_name", name)
        with self._lock:
            self._counts[_COUNT][model, ("status", status)] += 1
            if status == "OK":
                self._counts[_BY_VERSION][model, ("version", version)] += 1
                key = model, ("API", _APIS[entrypoint]), ("entrypoint", entrypoint)
                buckets = self._buckets.setdefault(key, [0] * (len(_LIMITS) + 1))
                buckets[bisect.bisect_left(_LIMITS, 1e6 * seconds)] += 1
                self._sums[key] += 1e6 * seconds

    def page(self, live: Mapping[str, int]) -> str:
        """Returns what Prometheus reads. `live` has the version of each model."""
        with self._lock:
            return "".join(f"{line}\n" for line in self._lines(live))

    def _lines(self, live: Mapping[str, int]) -> Iterator[str]:
        for name in (_COUNT, _BY_VERSION):
            yield f"# TYPE {name} counter"
            yield from (_sample(name, *pair) for pair in self._counts[name].items())
        yield f"# TYPE {_LIVE} gauge"
        yield from (_sample(_LIVE, (("model_name", x),), live[x]) for x in live)
        yield f"# TYPE {_LATENCY} histogram"
        limits = [*(f"{limit:g}" for limit in _LIMITS), "+Inf"]
        for labels, buckets in self._buckets.items():
            for limit, count in zip(limits, itertools.accumulate(buckets), strict=True):
                yield _sample(f"{_LATENCY}_bucket", (*labels, ("le", limit)), count)
            yield _sample(f"{_LATENCY}_sum", labels, self._sums[labels])
            yield _sample(f"{_LATENCY}_count", labels, sum(buckets))


def _sample(name: str, labels: Labels, value: float) -> str:
    pairs = ",".join(f"{key}={json.dumps(str(x), ensure_ascii=False)}" for key, x in labels)
    return f"{name}{{{pairs}}} {value}"
