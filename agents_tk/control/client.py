"""Reaching a run from another process."""

import json
import socket
import time
from pathlib import Path
from typing import Any

from agents_tk.control.address import FOLDER, STATUS, socket_address
from agents_tk.control.board import COMPLETED, FAILED
from agents_tk.files import is_held

DEFAULT_TIMEOUT = 600.0


def ask(run: Path, command: str, timeout: float = DEFAULT_TIMEOUT, **arguments: Any) -> Any:
    """Returns a command's result, or the `status`, `parameters` or `events`.

    It waits for a run that is starting up. One that has ended still has a `status`.
    """
    deadline = time.monotonic() + timeout
    while not (connection := _connect(run)):
        if not is_held(run):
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


def _connect(run: Path) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        with socket_address(run) as address:
            connection.connect(address)
    except OSError as error:
        connection.close()
        if isinstance(error, PermissionError):
            raise PermissionError(f"Only the user who runs '{run}' can control it.") from None
        return None
    return connection


def _last_status(run: Path, command: str) -> dict[str, Any]:
    try:
        status = json.loads((run / FOLDER / STATUS).read_bytes())
        state = status["state"]
    except (KeyError, OSError, TypeError, ValueError):
        raise ConnectionError(
            f"Nothing is training in '{run}'. Name the folder of a running `agents-tk train`."
        ) from None
    if state not in (COMPLETED, FAILED):
        status |= {"state": FAILED, "error": "The process has been killed."}
    if command != "status":
        raise ConnectionError(f"The run in '{run}' has {status['state']}, so it takes no commands.")
    return status
