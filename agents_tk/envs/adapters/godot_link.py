"""The socket of Godot RL Agents' protocol: a 4-byte length, and then a JSON object."""

import json
import reprlib
import socket
import sys
import time
from typing import Any

from agents_tk_client.addresses import Address

LARGEST_MESSAGE = 2**28


class GodotLink:
    """Waits for the one game that will connect."""

    def __init__(self, address: Address, timeout: float) -> None:
        listener, self.address = address.listen()
        self._timeout = timeout
        with listener:
            print(f"Waiting for a Godot game at {self.address}", file=sys.stderr, flush=True)
            listener.settimeout(timeout)
            try:
                self._connection, _ = listener.accept()
            except TimeoutError:
                raise TimeoutError(
                    f"No game has connected to {self.address} in {timeout:g} s. Start one with its "
                    "Sync node in training mode, or add ?timeout=SECONDS to the address."
                ) from None
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def tell(self, kind: str, **fields: Any) -> None:
        """Sends a message."""
        body = json.dumps({"type": kind, **fields}).encode()
        self._connection.settimeout(self._timeout)
        self._connection.sendall(len(body).to_bytes(4, "little") + body)

    def ask(self, kind: str, answer_kind: str, **fields: Any) -> dict[str, Any]:
        """Sends a message, and returns the game's answer."""
        deadline = time.monotonic() + self._timeout
        try:
            self.tell(kind, **fields)
            if (size := int.from_bytes(self._read(4, deadline), "little")) > LARGEST_MESSAGE:
                raise ValueError(f"it has {size:,} bytes, and the limit is {LARGEST_MESSAGE:,}")
            answer = json.loads(self._read(size, deadline))
            if not isinstance(answer, dict) or answer.get("type") != answer_kind:
                raise ValueError(f"its `type` is not {answer_kind!r}: {reprlib.repr(answer)}")
        except TimeoutError:
            message = f"The game at {self.address} has been silent for {self._timeout:g} s."
            raise TimeoutError(message) from None
        except OSError:
            raise ConnectionError(f"The game at {self.address} has quit.") from None
        except (RecursionError, ValueError) as error:
            # Godot writes these as bare words in lower case, which JSON does not have.
            is_word = isinstance(error, json.JSONDecodeError) and error.doc[error.pos :].lstrip(
                "-"
            )[:3] in ("nan", "inf")
            problem = "it holds a NaN or an infinity" if is_word else error
            raise ValueError(f"The game's answer to `{kind}` cannot be read: {problem}.") from None
        return answer

    def close(self) -> None:
        """Ends the connection."""
        self._connection.close()

    def _read(self, size: int, deadline: float) -> bytearray:
        data = bytearray()
        while len(data) < size:
            self._connection.settimeout(max(deadline - time.monotonic(), 1e-3))
            if not (part := self._connection.recv(min(size - len(data), 2**20))):
                raise ConnectionError
            data += part
        return data
