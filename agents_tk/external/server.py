"""Listening for simulators, with a thread for each."""

import contextlib
import itertools
import logging
import threading

from agents_tk.external.exchange import POLL_SECONDS, Exchange, Guest
from agents_tk.external.hello import read_hello
from agents_tk_client.addresses import Address
from agents_tk_client.links import LINKS, Link, remove_leftovers
from agents_tk_client.wire import Kind, Message, WireError

MOST_CLIENTS = 64
HEARTBEAT_SECONDS = 0.25
# A stranger holds one of the places until it has shown its token.
HELLO_SECONDS = 10.0

_log = logging.getLogger("agents_tk")


class Server:
    """Whatever a client does, only its own connection ends.

    Attributes:
        address: Where it listens, with the real port.
    """

    def __init__(self, address: Address, exchange: Exchange, token: str, timeout: float) -> None:
        self._exchange, self._token, self._timeout = exchange, token, timeout
        self._listener, self.address = address.listen()
        self._listener.settimeout(POLL_SECONDS)
        remove_leftovers(address)
        self._guests: set[Guest] = set()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def close(self, ending: Message) -> None:
        """Stops listening, and ends every connection."""
        self._closing.set()
        self._thread.join()
        self._listener.close()
        for guest in self._guests.copy():
            self._exchange.dismiss(guest, ending)
        self._exchange.end(ending)

    def _accept(self) -> None:
        numbers = itertools.count(1)
        while not self._closing.is_set():
            try:
                connection, peer = self._listener.accept()
            except OSError as error:
                # Such as a lack of descriptors, which may pass.
                self._closing.wait(0 if isinstance(error, TimeoutError) else POLL_SECONDS)
                continue
            origin = f" ({peer[0]})" if isinstance(peer, tuple) else ""
            self._guests.add(guest := Guest(f"Client {next(numbers)}{origin}", connection))
            arguments = guest, len(self._guests) <= MOST_CLIENTS
            threading.Thread(target=self._serve, args=arguments, daemon=True).start()

    def _serve(self, guest: Guest, has_slot: bool) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._exchange.leave, guest)
            stack.callback(self._guests.discard, guest)
            stack.enter_context(guest.connection)
            stack.enter_context(contextlib.suppress(OSError, WireError))
            link = LINKS[self.address.scheme](guest.connection, min(self._timeout, HELLO_SECONDS))
            stack.callback(link.close)
            try:
                if not has_slot:
                    raise WireError("full", f"The trainer has {MOST_CLIENTS} clients. Try later.")
                ending = self._converse(guest, link)
            except WireError as error:
                if error.name == "disconnected" and not (link.is_mid_message or guest.ending):
                    _log.info("%s has left.", guest.name)
                    return
                ending = guest.ending or error.as_message()
            except MemoryError:
                ending = WireError("too_large", "The trainer has no memory for it.").as_message()
            if ending.kind >= Kind.TIMEOUT and not ending.text.startswith("failed"):
                # The text may quote the client, whose control characters must not reach a terminal.
                text = "".join(x if x.isprintable() else " " for x in ending.text)
                _log.warning("%s is dropped. %s", guest.name, text)
            link.timeout = 1.0
            link.send(ending)

    def _converse(self, guest: Guest, link: Link) -> Message:
        """Returns the guest's ending."""
        link.greet(self.address)
        self._exchange.join(guest, read_hello(link.receive(largest_data=0), self._token))
        link.timeout = self._timeout
        _log.info("%s has joined.", guest.name)
        while True:
            while not (reply := self._exchange.await_reply(guest, HEARTBEAT_SECONDS)):
                link.send(Message(Kind.WAITING))
            if reply.kind != Kind.SUCCESS:
                return reply
            link.send(reply)
            self._take_request(guest, link.receive())

    def _take_request(self, guest: Guest, request: Message) -> None:
        if request.kind == Kind.EPISODES:
            self._exchange.hand_in(guest, request.arrays)
            _log.debug("%s has sent %d steps.", guest.name, len(request.arrays["reward"]))
        elif request.kind == Kind.STOP:
            _log.info("%s asks training to stop.", guest.name)
            self._exchange.ask_to_stop()
        else:
            raise WireError("malformed", f"Send EPISODES or STOP here, not {request.kind.name}.")
