"""Reaching a run from another process."""

import contextlib
import hmac
import json
import secrets
import socket
import time
from pathlib import Path
from typing import Any

from agents_tk.control.address import FOLDER, LOOPBACK, SECRET_SIZE, STATUS, Address
from agents_tk.control.board import COMPLETED, FAILED
from agents_tk.core.files import is_held
from exporters.formats.versioned import DAMAGE, damaged

DEFAULT_TIMEOUT = 600.0
# For whatever is on the port of a run that seems to have ended.
_PATIENCE_SECONDS = 5


def ask(run: Path, command: str, timeout: float = DEFAULT_TIMEOUT, **arguments: Any) -> Any:
    """Returns a command's result, or the `status`, `parameters` or `events`.

    It waits for a run that is starting up. One that has ended still has a `status`.
    """
    deadline = time.monotonic() + timeout
    while not (connection := connect(run, timeout)):
        if not (is_held(run) or is_held(run / FOLDER)):
            return _last_status(run, command)
        if time.monotonic() > deadline:
            raise TimeoutError(f"The run in '{run}' has not listened within {timeout:g} s.")
        time.sleep(0.1)
    with connection, connection.makefile("rb") as replies:
        connection.settimeout(timeout)
        try:
            request = {"command": command, "arguments": arguments}
            connection.sendall(json.dumps(request).encode() + b"\n")
            line = replies.readline()
        except TimeoutError:
            raise TimeoutError(
                f"The run in '{run}' has not answered within {timeout:g} s. It may yet apply this."
            ) from None
        except ConnectionError:
            line = b""
    if not line:
        if command == "status":
            return ask(run, command, timeout)
        raise ConnectionError(f"The run in '{run}' has ended before it answered.")
    if "error" in (answer := json.loads(line)):
        raise ValueError(answer["error"])
    return answer["reply"]


def connect(run: Path, timeout: float = DEFAULT_TIMEOUT) -> socket.socket | None:
    """Returns a connection that is ready for a request, or None if the run does not listen."""
    is_alive = is_held(run / FOLDER)
    if not (address := Address.read(run)):
        return None
    seconds = timeout if is_alive else min(timeout, _PATIENCE_SECONDS)
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        connection = socket.create_connection((LOOPBACK, address.port), seconds)
        stack.enter_context(connection)
        connection.sendall(challenge := secrets.token_bytes(SECRET_SIZE))
        if hmac.compare_digest(connection.recv(SECRET_SIZE), address.proof(challenge)):
            connection.sendall(address.token)
            stack.pop_all()
            return connection
    if is_alive and address.machine != socket.gethostname():
        raise ConnectionError(f"'{run}' is training on {address.machine}. Control it from there.")
    return None


def _last_status(run: Path, command: str) -> dict[str, Any]:
    try:
        status = json.loads((path := run / FOLDER / STATUS).read_bytes())
        state, status["pending"] = status["state"], dict(status["pending"])
    except OSError:
        raise ConnectionError(
            f"Nothing is training in '{run}'. Name the folder of a running `agents-tk train`."
        ) from None
    except DAMAGE as error:
        raise damaged(path, error, "Nothing is training there. Resuming writes it anew.") from error
    if state not in (COMPLETED, FAILED):
        status |= {"state": FAILED, "error": "The process has been killed."}
    if command != "status":
        raise ConnectionError(f"The run in '{run}' has {status['state']}, so it takes no commands.")
    return status
