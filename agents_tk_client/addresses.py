"""Reading `tcp://HOST:PORT`, `shm://NAME` and `godot://HOST:PORT`, with their options."""

import ipaddress
import re
import socket
import sys
import urllib.parse
from collections.abc import Collection
from typing import NamedTuple

DEFAULT_ADDRESS = "tcp://127.0.0.1:11010"
DEFAULT_TIMEOUT = 120.0
TOKEN_VARIABLE = "AGENTS_TK_TOKEN"
_DEFAULT_PORTS = {"tcp": 11010, "godot": 11008}


class Address(NamedTuple):
    """For shared memory, `host` is the name."""

    scheme: str
    host: str
    port: int
    options: dict[str, str]

    def __str__(self) -> str:
        if self.scheme == "shm":
            return f"shm://{self.host}"
        return f"{self.scheme}://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    def endpoint(self) -> tuple[socket.AddressFamily, object]:
        """Returns what a socket binds or connects to."""
        if self.scheme == "shm":
            # An abstract name is no file, so it goes when its process does.
            return socket.AF_UNIX, f"\0agents-tk.{self.host}"
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise ValueError(f"The host of {self} is unknown: {error}") from None
        family, *_, place = min(found, key=lambda item: item[0] != socket.AF_INET)
        return family, place

    def is_local(self) -> bool:
        """Whether only this machine can reach it."""
        place = self.endpoint()[1]
        return not isinstance(place, tuple) or ipaddress.ip_address(place[0]).is_loopback

    def listen(self) -> tuple[socket.socket, "Address"]:
        """Returns a listening socket, and the address with any port 0 filled in."""
        family, place = self.endpoint()
        try:
            if self.scheme == "shm":
                return _listen_by_name(str(place)), self
            listener = socket.create_server(place, family=family)  # type: ignore[arg-type]
        except OSError as error:
            raise OSError(
                f"Cannot listen at {self}: {error}. Stop what is there, or use another address."
            ) from None
        return listener, self._replace(port=listener.getsockname()[1])


def parse_address(text: str, schemes: Collection[str] = ("tcp", "shm")) -> Address:
    """A host that is left out is 127.0.0.1, and a port the scheme's usual one."""
    forms = [f"{scheme}://{'NAME' if scheme == 'shm' else 'HOST:PORT'}" for scheme in schemes]
    try:
        parts = urllib.parse.urlsplit(str(text).strip())
        if parts.scheme not in schemes or parts.path.strip("/") or "@" in parts.netloc:
            raise ValueError("it has another form")
        options = dict(urllib.parse.parse_qsl(parts.query, keep_blank_values=True))
        if parts.scheme != "shm":
            port = _DEFAULT_PORTS[parts.scheme] if parts.port is None else parts.port
            return Address(parts.scheme, parts.hostname or "127.0.0.1", port, options)
        if not re.fullmatch(r"[\w-]{1,40}", parts.netloc, re.ASCII):
            raise ValueError("a name has 1 to 40 letters, digits, dashes or underscores")
    except ValueError as error:
        raise ValueError(f"The address {text!r} must be {' or '.join(forms)}: {error}.") from None
    if sys.platform != "linux":
        raise ValueError(f"{text!r} needs Linux. Use tcp://127.0.0.1:PORT.")
    return Address("shm", parts.netloc, 0, options)


def _listen_by_name(name: str) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(name)
        listener.listen()
        return listener.dup()
