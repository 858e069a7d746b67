"""Where a run listens, and the size of what is said there: a line of JSON each way."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

FOLDER, SOCKET, STATUS = "control", "socket", "status.json"
LONGEST_REQUEST = 2**16
_LONGEST_ADDRESS = 100


@contextlib.contextmanager
def socket_address(run: Path) -> Iterator[str]:
    """Yields a path to the run's socket that is short enough for the system to take."""
    if len(os.fsencode(path := run / FOLDER / SOCKET)) <= _LONGEST_ADDRESS:
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as scratch:
        (link := Path(scratch, "run")).symlink_to(path.parent.absolute())
        yield str(link / SOCKET)
