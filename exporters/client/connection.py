"""What a client asks of a server in either protocol, and how it tries again."""

import random
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, TypeVar

from exporters.runtime.interface import Arrays, Layout

_FIRST_WAIT, _LONGEST_WAIT = 0.1, 2.0
_Answer = TypeVar("_Answer")


class NotServed(ValueError):
    """The server has no such model or version, or has it no longer."""


class TooLarge(ValueError):
    """The server, or a proxy before it, takes no request of that size."""


class Transient(ConnectionError):
    """Another try may succeed."""


class Connection(Protocol):
    """A server. Each method is one try, which may take `seconds`."""

    def states(self, name: str, seconds: float) -> Mapping[int, str]:
        """Returns the state of each version of a model, such as "AVAILABLE"."""

    def metadata(
        self, name: str, which: int | str, seconds: float
    ) -> tuple[int, Mapping[str, Layout]]:
        """Returns the number and the signatures of a version, given by that or by a label."""

    def predict(
        self, name: str, version: int, signature: str, inputs: Arrays, seconds: float
    ) -> Arrays:
        """Returns the outputs. Over REST they lack their dtypes, and a lone one is named ""."""


class Patience(NamedTuple):
    """How long a request may take with all its tries, and how many may follow the first."""

    timeout: float
    retries: int

    def run(self, attempt: Callable[[float], _Answer]) -> _Answer:
        """Acting changes nothing on the server, so any request may go again."""
        deadline = time.monotonic() + self.timeout
        for tried in range(self.retries):
            try:
                return attempt(max(deadline - time.monotonic(), 1e-3))
            except Transient:
                # At uneven times, so that many clients do not all come back at once.
                jitter = random.SystemRandom().uniform(0.5, 1)
                wait = jitter * min(_FIRST_WAIT * 2 ** min(tried, 16), _LONGEST_WAIT)
                if time.monotonic() + wait >= deadline:
                    raise
                time.sleep(wait)
        return attempt(max(deadline - time.monotonic(), 1e-3))


def unreachable(url: str, cause: object) -> Transient:
    """Returns the error for a request that has got no answer."""
    return Transient(f"No answer from {url}. Is a server running on that port? ({cause})")


def answered(kind: type[Exception], url: str, problem: object) -> Exception:
    """Returns the error for a request that the server has refused."""
    return kind(f"{url} has answered: {problem}")
