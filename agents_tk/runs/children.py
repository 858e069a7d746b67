"""Commands of `agents-tk` in processes of their own, which end when this one does."""

import contextlib
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import IO, Any, cast

import psutil

from agents_tk.core import signals

# For a child that has been told to stop to save its checkpoint.
GRACE_SECONDS = 120
POLL_SECONDS = 0.1
PROGRAM = "agents_tk.cli.child"


class Child:
    """A command that stops once its standard input closes, as it does if this process is killed."""

    def __init__(self, *arguments: str, **streams: Any) -> None:
        # The working folder comes before the libraries only if it does so here, as under `-m`.
        options = ["-m"] if sys.path[0] == os.getcwd() else ["-P", "-m"]
        self.process = subprocess.Popen(
            [sys.executable, *options, PROGRAM, *arguments], stdin=subprocess.PIPE, **streams
        )
        self._deadline = math.inf

    def stop(self, number: int | None = None) -> None:
        """Asks it to save and end, or passes on a signal."""
        # On Windows it has had the console's Ctrl-C, and can be sent nothing but a kill.
        if number and sys.platform != "win32":
            self.process.send_signal(number)
        # After a signal this would count as a second one, which does not wait for a checkpoint.
        elif not number and self._deadline == math.inf:
            self._close()
        self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS)

    def poll(self) -> int | None:
        """Returns its exit status, if it has ended. One that will not stop is killed."""
        if (status := self.process.poll()) is not None:
            self._close()
            return status if status >= 0 else 128 - status
        if time.monotonic() > self._deadline:
            with contextlib.suppress(psutil.Error):
                for worker in psutil.Process(self.process.pid).children(recursive=True):
                    worker.kill()
            self.process.kill()
        return None

    def wait(self) -> int:
        """Returns its exit status."""
        while (status := self.poll()) is None:
            time.sleep(POLL_SECONDS)
        return status

    def _close(self) -> None:
        cast(IO[bytes], self.process.stdin).close()


@contextlib.contextmanager
def supervised(children: list[Child]) -> Iterator[list[int]]:
    """Passes Ctrl-C and SIGTERM on to those in the list, and yields the signals as they come.

    No child outlives the block, and a signal is raised at its end.
    """
    received: list[int] = []

    def pass_on(number: int, frame: Any) -> None:
        received.append(number)
        for child in children:
            child.stop(number)

    with signals.handled(pass_on):
        try:
            yield received
        finally:
            for child in children:
                child.stop()
            for child in children:
                child.wait()
    if received:
        raise signals.interruption(received[0])
