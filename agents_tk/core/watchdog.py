"""A process that counts another's signals, and kills it if a second one has not ended it.

A thread could not do that, since C code that hangs may hold the interpreter's lock. This file is
run as a script, and so that it starts at once it imports nothing of the package.

Standard input has a byte for each signal as it arrives, and `ASKS` plus the signal's number once
Python gets to handle it. The answer to that is one byte: how many signals count so far.
"""

import contextlib
import os
import signal
import sys
import threading
import time

ASKS, QUIT = 128, 0
SIGNALS = signal.SIGINT, signal.SIGTERM
# `timeout` and other launchers pass on a signal that the whole process group has had already.
ECHO_SECONDS = 0.4
_GRACE_SECONDS = 2


def watch(pid: int, notice: str, spared: list[int]) -> None:
    """Runs until it is told to quit, or the process has gone. `spared` signals never kill."""
    for ignored in SIGNALS:
        signal.signal(ignored, signal.SIG_IGN)
    count, counted_at, unasked = 0, 0.0, set()
    while (byte := os.read(0, 1)) and byte[0] != QUIT:
        is_question, number = divmod(byte[0], ASKS)
        # If a library has taken the wake-up descriptor for itself, only the question comes.
        is_arrival = number in SIGNALS and not (is_question and number in unasked)
        if is_arrival and (not count or time.monotonic() - counted_at > ECHO_SECONDS):
            count, counted_at = count + 1, time.monotonic()
            if count == 1 and notice:
                _say(f"{signal.Signals(number).name}: {notice}")
            elif count > 1 and number not in spared:
                threading.Thread(target=_kill_later, args=[pid], daemon=True).start()
        if is_question:
            unasked.discard(number)
            os.write(1, bytes([min(count, 255)]))
        else:
            unasked.add(number)


def _kill_later(pid: int) -> None:
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        time.sleep(_GRACE_SECONDS)
        # It may only be waiting for a worker that hangs, and can then end in good order. On
        # Windows a virtual environment's launcher stands between it and this process.
        for child in process.children(recursive=True):
            if child.pid not in (os.getpid(), os.getppid()):
                with contextlib.suppress(psutil.Error):
                    child.kill()
        time.sleep(_GRACE_SECONDS)
        _say("The process is stuck, so it is killed.")
        process.kill()


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # Ctrl-C also ends a `tee` that was reading this.
        os.write(2, f"\n{text}\n".encode())


if __name__ == "__main__":
    watch(int(sys.argv[1]), sys.argv[2], list(map(int, sys.argv[3:])))
