"""The two transports. Each sends a message's head through a socket, and they differ in its data."""

import contextlib
import mmap
import os
import re
import secrets
import socket
import struct
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from agents_tk_client import wire
from agents_tk_client.addresses import Address
from agents_tk_client.wire import Head, Kind, Message, Scattered, WireError

REGIONS = Path("/dev/shm")


class Link:
    """One end of a connection, with the data in the socket too. Every failure is a `WireError`.

    Attributes:
        timeout: The most seconds that sending or receiving one message may take.
        is_mid_message: Whether a message has begun to arrive, and not ended.
    """

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        self.connection, self.timeout, self.is_mid_message = connection, timeout, False
        self._deadline = 0.0
        if connection.family != getattr(socket, "AF_UNIX", None):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def greet(self, address: Address) -> None:
        """Begins the trainer's side."""
        self.send(Message(Kind.GREETING))

    def take_greeting(self, greeting: Message) -> None:
        """Begins the client's side."""

    def send(self, message: Message) -> None:
        """Sends a message. The arrays that `receive` last returned may change."""
        head = wire.head_of(message)
        with self._naming_failures():
            self._send(head, message)

    def receive(self, largest_data: int = wire.LARGEST_DATA) -> Message:
        """Returns the next message, whose arrays last until `send` or `close`."""
        with self._naming_failures():
            head = wire.read_head(lambda size: self._read(size).tobytes(), largest_data)
            arrays = head.arrays_in(self._data(head.size)) if head.size else {}
        self.is_mid_message = False
        return Message(head.kind, head.text, arrays)

    def close(self) -> None:
        """Ends the connection."""
        self.connection.close()

    def _send(self, head: Head, message: Message) -> None:
        self._write(head.to_bytes())
        end = 0
        for entry, array in zip(head.entries, message.arrays.values(), strict=True):
            self._write(bytes(entry.start - end))
            self._write(np.ascontiguousarray(array).data)
            end = entry.end

    def _data(self, size: int) -> np.ndarray:
        return self._read(size)

    def _write(self, data: bytes | memoryview) -> None:
        if data:
            self._wind_clock()
            self.connection.sendall(data)

    def _read(self, size: int) -> np.ndarray:
        # The system backs this with memory only as it fills.
        data, filled = np.empty(size, np.uint8), 0
        while filled < size:
            self._wind_clock()
            if not (count := self.connection.recv_into(data.data[filled:])):
                raise ConnectionError
            filled, self.is_mid_message = filled + count, True
        return data

    def _wind_clock(self) -> None:
        self.connection.settimeout(max(self._deadline - time.monotonic(), 1e-3))

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        self._deadline = time.monotonic() + self.timeout
        try:
            yield
        except TimeoutError:
            raise WireError(
                "silent", f"No whole message got through in {self.timeout:g} s."
            ) from None
        except OSError:
            when = " in the middle of a message" * self.is_mid_message
            raise WireError("disconnected", f"The other side has gone{when}.") from None


class SharedLink(Link):
    """The data lies in a region that both sides map. They take turns, so one serves both ways."""

    _path: Path | None = None
    _descriptor = -1
    _backed = 0

    def greet(self, address: Address) -> None:
        self._require_same_user()
        path = REGIONS / f"agents-tk.{address.host}.{secrets.token_hex(8)}"
        self._map(path, os.O_CREAT | os.O_EXCL)
        self.send(Message(Kind.GREETING, path.name))

    def take_greeting(self, greeting: Message) -> None:
        self._require_same_user()
        if not re.fullmatch(r"agents-tk\.[\w.-]+", greeting.text):
            raise WireError("malformed", f"{greeting.text[:100]!r} is not the name of a region.")
        self._map(REGIONS / greeting.text, 0)
        # With no name, it is freed once both sides have gone, however they go.
        self._forget_name()

    def receive(self, largest_data: int = wire.LARGEST_DATA) -> Message:
        message = super().receive(largest_data)
        self._forget_name()
        return message

    def close(self) -> None:
        super().close()
        self._forget_name()
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor, self._region = -1, np.empty(0, np.uint8)

    def _send(self, head: Head, message: Message) -> None:
        if head.size:
            for name, view in head.arrays_in(self._data(head.size)).items():
                array = message.arrays[name]
                array.copy_to(view) if isinstance(array, Scattered) else np.copyto(view, array)
        self._write(head.to_bytes())

    def _data(self, size: int) -> np.ndarray:
        if self._descriptor < 0:
            raise WireError("malformed", "A message has data before there is a region.")
        if size > self._backed:
            try:
                # To touch a page for which there is no room would kill the process.
                os.posix_fallocate(self._descriptor, 0, size)
            except OSError as error:
                message = f"{REGIONS} has no room for {size:,} bytes ({error}). Send less at once."
                raise WireError("too_large", message) from None
            self._backed = size
        return self._region[:size]

    def _map(self, path: Path, flags: int) -> None:
        try:
            self._descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | flags, 0o600)
            self._path = path
            os.ftruncate(self._descriptor, wire.LARGEST_DATA)
            self._region = np.frombuffer(mmap.mmap(self._descriptor, wire.LARGEST_DATA), np.uint8)
        except OSError as error:
            raise WireError("failed", f"Cannot share '{path}': {error}. Use TCP.") from None

    def _forget_name(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
            self._path = None

    def _require_same_user(self) -> None:
        peer = self.connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", peer)[1] != os.geteuid():
            raise WireError("token", "Shared memory joins only the processes of one user.")


LINKS: dict[str, type[Link]] = {"tcp": Link, "shm": SharedLink}


def remove_leftovers(address: Address) -> None:
    """Removes the empty regions of a trainer of this name that was killed while it greeted."""
    if address.scheme == "shm":
        for path in REGIONS.glob(f"agents-tk.{address.host}.*"):
            with contextlib.suppress(OSError):
                path.unlink()
