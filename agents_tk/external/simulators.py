"""Simulators in other processes, as an env for `fit`."""

import os
import sys
from collections.abc import Callable
from typing import Any, Self

from agents_tk.core.rules import TIMEOUT, Rule
from agents_tk.core.specs import EnvSpec
from agents_tk.external.exchange import Exchange
from agents_tk.external.hello import Hello
from agents_tk.external.opened import with_address_options
from agents_tk.external.server import Server
from agents_tk_client.addresses import (
    DEFAULT_ADDRESS,
    DEFAULT_TIMEOUT,
    TOKEN_VARIABLE,
    parse_address,
)
from agents_tk_client.launcher import ANNOUNCEMENT
from agents_tk_client.wire import Kind, Message, WireError

SHORTEST_TOKEN = 16


class Simulators:
    """Listens for simulators that run the policy themselves, and send back their episodes.

    Args:
        address: `tcp://HOST:PORT` or `shm://NAME`. Port 0 is any free one.
        token: What each client must show. None: the environment's AGENTS_TK_TOKEN. Any host but
            loopback needs one, of 16 characters or more.
        timeout: The seconds after which a silent client is dropped.
        max_lag: An agent without replay drops a batch from a policy more versions old than this.

    Attributes:
        address: Where it listens, with the real port.
        closed: Whether `close` has been called.
        exchange: Where clients hand in their episodes, and wait for the next policy.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        token: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        max_lag: int = 4,
    ) -> None:
        place = parse_address(address)
        options = with_address_options(
            Simulators, place.options, {"timeout": timeout, "max_lag": max_lag}
        )
        token = os.environ.get(TOKEN_VARIABLE, "") if token is None else token
        if not isinstance(token, str):
            raise TypeError(f"`token` must be text. Received: a {type(token).__name__}")
        if len(token) < SHORTEST_TOKEN and not place.is_local():
            raise ValueError(
                f"Other machines can reach {place}, so it needs a token of {SHORTEST_TOKEN} "
                f"characters or more. Set {TOKEN_VARIABLE} on both sides, or use 127.0.0.1."
            )
        timeout = TIMEOUT.check("timeout", options["timeout"])
        self.exchange = Exchange(Rule(int, at_least=0).check("max_lag", options["max_lag"]))
        self._server = Server(place, self.exchange, token, timeout)
        self.address, self.closed = str(self._server.address), False
        self._hello: Hello | None = None
        self._is_announced = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if not self.closed:
            self.closed = True
            self._server.close(ending_for(error, is_complete=False))

    @property
    def spec(self) -> EnvSpec:
        """The spec of the agent that trains here, or else that of the first client. It waits."""
        return self.exchange.spec or self.first_hello().spec

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that the first client has sent, unchecked. It waits."""
        return dict(self.first_hello().settings)

    def close(self) -> None:
        """Stops listening, and tells each client that training has stopped."""
        self.__exit__(None, None, None)

    def first_hello(self, check: Callable[[Hello], object] | None = None) -> Hello:
        """Returns the hello of the first client that passes `check`. It waits."""
        self._hello = self._hello or self.open().first_hello(check)
        return self._hello

    def open(self) -> Exchange:
        """Returns the exchange, and says once where simulators are awaited."""
        if self.closed:
            raise ValueError(f"{self.address} has been closed. Make a new `Simulators`.")
        if not self._is_announced:
            self._is_announced = True
            print(f"{ANNOUNCEMENT}{self.address}", file=sys.stderr, flush=True)
        return self.exchange


def ending_for(error: BaseException | None, is_complete: bool) -> Message:
    """Returns what clients are told of the end of training."""
    if isinstance(error, Exception):
        return WireError("failed", f"The trainer has failed: {error}").as_message()
    if is_complete and error is None:
        return Message(Kind.COMPLETED, "Training has taken all its steps.")
    return Message(Kind.STOPPED, "Training has been stopped.")
