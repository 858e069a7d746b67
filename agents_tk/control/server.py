"""A session's end of its socket."""

import contextlib
import dataclasses
import json
import socket
import socketserver
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agents_tk.control.address import FOLDER, LONGEST_REQUEST, SOCKET, STATUS, socket_address
from agents_tk.control.board import plain
from agents_tk.files import exclusive, replacing

_PATIENCE_SECONDS = 5


@contextlib.contextmanager
def listening(run: Path, session: Any) -> Iterator[None]:
    """Answers for the session on a socket that only this user can open."""

    class Handler(socketserver.StreamRequestHandler):
        timeout = _PATIENCE_SECONDS

        def handle(self) -> None:
            with contextlib.suppress(OSError):
                reply = _reply(session, self.rfile.readline(LONGEST_REQUEST + 1))
                self.wfile.write(json.dumps(plain(reply)).encode() + b"\n")

    class Server(socketserver.ThreadingTCPServer):
        address_family = getattr(socket, "AF_UNIX", -1)
        request_queue_size = 128
        # Closing does not wait for commands, which are answered only once the session has ended.
        block_on_close = False

    path = run / FOLDER / SOCKET
    with exclusive(path.parent), contextlib.ExitStack() as stack:
        try:
            # The folder shuts others out even before the socket has its own mode.
            path.parent.chmod(0o700)
            path.unlink(missing_ok=True)
            with socket_address(run) as address:
                server = stack.enter_context(Server(address, Handler))  # type: ignore[arg-type]
            stack.callback(path.unlink, missing_ok=True)
            path.chmod(0o600)
        except OSError as error:
            warnings.warn(
                f"'{run}' cannot be controlled, as it has no socket: {error}", stacklevel=4
            )
        else:
            threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
            stack.callback(server.shutdown)
        yield


def save_status(run: Path, snapshot: dict[str, Any]) -> None:
    """Leaves a snapshot for when the process has gone, if the disk has room."""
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
