"""A session's end of the connection."""

import contextlib
import dataclasses
import hmac
import json
import secrets
import socket
import socketserver
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agents_tk.control.address import (
    ADDRESS,
    FOLDER,
    LONGEST_REQUEST,
    LOOPBACK,
    SECRET_SIZE,
    STATUS,
    Address,
)
from agents_tk.control.board import plain
from agents_tk.core.files import exclusive
from exporters.formats.staging import replacing

_PATIENCE_SECONDS = 5
_MOST_CONNECTIONS = 128


@contextlib.contextmanager
def listening(run: Path, session: Any) -> Iterator[None]:
    """Answers for the session on loopback, behind a token that only this user can read."""
    folder = run / FOLDER
    # Windows heeds this mode only as the folder is made.
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with exclusive(folder), contextlib.ExitStack() as stack:
        try:
            (folder / ADDRESS).unlink(missing_ok=True)
            folder.chmod(0o700)
            server = stack.enter_context(_Server(session))
            server.address.write(run)
        except OSError as error:
            stack.close()
            warnings.warn(f"'{run}' trains without live control: {error}", stacklevel=4)
        else:
            threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
            stack.callback(server.shutdown)
            stack.callback(_withdraw, folder / ADDRESS)
        yield


class _Server(socketserver.ThreadingTCPServer):
    request_queue_size = _MOST_CONNECTIONS
    # Closing does not wait for commands, which are answered only once the session has ended.
    block_on_close = False

    def __init__(self, session: Any) -> None:
        super().__init__((LOOPBACK, 0), _Handler)
        token = secrets.token_bytes(SECRET_SIZE)
        self.address = Address(socket.gethostname(), self.server_address[1], token)
        # Any user can connect, and must not use up the descriptors that checkpoints need.
        self.session, self.slots = session, threading.Semaphore(_MOST_CONNECTIONS)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self.slots.acquire(blocking=False)


class _Handler(socketserver.StreamRequestHandler):
    server: _Server
    timeout = _PATIENCE_SECONDS

    def handle(self) -> None:
        address, receive = self.server.address, self.connection.recv
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(self.server.slots.release)
            # One read each, so that a stranger cannot stay by sending slowly.
            self.wfile.write(address.proof(receive(SECRET_SIZE)))
            if hmac.compare_digest(receive(SECRET_SIZE), address.token):
                reply = _reply(self.server.session, self.rfile.readline(LONGEST_REQUEST + 1))
                self.wfile.write(json.dumps(plain(reply)).encode() + b"\n")


def _withdraw(path: Path) -> None:
    with contextlib.suppress(OSError):  # On Windows a client may have it open.
        path.unlink()


def save_status(run: Path, snapshot: dict[str, Any]) -> None:
    """Leaves a snapshot for when the process has gone, if the disk has space."""
    with contextlib.suppress(OSError), replacing(run / FOLDER / STATUS) as scratch:
        scratch.write_text(json.dumps(plain(snapshot)) + "\n")


def _reply(session: Any, line: bytes) -> dict[str, Any]:
    try:
        if len(line) > LONGEST_REQUEST:
            raise ValueError(f"it is longer than {LONGEST_REQUEST} bytes")
        request = json.loads(line)
        command, arguments = str(request["command"]), request.get("arguments", {})
        readers = {
            "status": session.snapshot,
            "parameters": session.list_parameters,
            "events": session.events,
        }
        if command in readers:
            return {"reply": readers[command](**arguments)}
        return {"reply": dataclasses.asdict(session.submit(command, **arguments).result())}
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        return {"error": f"The request cannot be read: {error}"}
