"""Ctrl-C and SIGTERM: the first may be put off, and a second ends the process, however it hangs."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, cast

from agents_tk.core import watchdog
from agents_tk.core.watchdog import SIGNALS

# What puts back the handlers of each block that is running.
_UNDOS: list[contextlib.ExitStack] = []


def interruption(number: int) -> BaseException:
    """Returns the exception that a signal ends a program with."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextlib.contextmanager
def handled(handler: Callable[[int, Any], Any], numbers: Iterable[int] = SIGNALS) -> Iterator[None]:
    """Sets a handler for the block, in this process alone. Only the main thread can."""
    with _undone() as undo:
        for number in numbers:
            undo.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        yield


@contextlib.contextmanager
def watched(
    note: Callable[[int, bool], None], notice: str = "", numbers: Iterable[int] = SIGNALS
) -> Iterator[None]:
    """Calls `note` with each signal's number and whether it is the first. Later ones also raise.

    The first prints `notice`. If the block has not ended a few seconds after the second, the
    process is killed, with all that it has started. Off the main thread this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    heard = 0

    def handle(number: int, frame: Any) -> None:
        nonlocal heard
        if (count := ask(number) or heard + 1) > heard:
            heard = count
            note(number, count == 1)
            if count > 1:
                raise interruption(number)

    with _watchdog(notice) as ask, handled(handle, numbers):
        yield


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Leaves the first Ctrl-C as it is, and makes a second one work where that has not."""

    def interrupt(number: int, is_first: bool) -> None:
        raise KeyboardInterrupt

    with watched(interrupt, numbers=[signal.SIGINT]):
        yield


@contextlib.contextmanager
def _watchdog(notice: str) -> Iterator[Callable[[int], int]]:
    """Yields a function that returns the count of signals, or 0 if there is nobody to ask."""
    if getattr(sys, "frozen", False) or not sys.executable:  # It would not start Python.
        yield lambda number: 0
        return
    # At a prompt or in a notebook, Ctrl-C must not cost all else that is in memory.
    spared = [signal.SIGINT.value] if hasattr(sys, "ps1") or sys.flags.inspect else []
    words = watchdog.__file__, os.getpid(), notice, *spared
    with subprocess.Popen(
        [sys.executable, "-P", *map(str, words)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,
    ) as process:
        questions, answers = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)

        def ask(number: int) -> int:
            with contextlib.suppress(OSError):
                questions.write(bytes([watchdog.ASKS + number]))
                return sum(answers.read(1))
            return 0

        with _undone() as undo:
            undo.callback(questions.close)
            if hasattr(os, "set_blocking"):  # Windows does not ask for it.
                os.set_blocking(questions.fileno(), False)
            # Python writes each signal's number there as it arrives, even in C code.
            before = signal.set_wakeup_fd(questions.fileno(), warn_on_full_buffer=False)
            undo.callback(signal.set_wakeup_fd, before)
            try:
                yield ask
            finally:
                # Closing is not enough, since a fork by C code may hold the pipe open.
                with contextlib.suppress(OSError):
                    questions.write(bytes([watchdog.QUIT]))


@contextlib.contextmanager
def _undone() -> Iterator[contextlib.ExitStack]:
    with contextlib.ExitStack() as undo:
        _UNDOS.append(undo)
        undo.callback(_UNDOS.remove, undo)
        yield undo


def _undo_all() -> None:
    """A forked env would be deaf to SIGTERM, and its signals would count as its parent's."""
    for undo in _UNDOS[::-1]:
        undo.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_undo_all)
