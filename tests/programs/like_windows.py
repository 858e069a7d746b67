"""Runs `agents-tk` with what Windows lacks taken away, and with its rules for open files."""

import errno
import inspect
import os
import signal
import socket
import sys
import types
from pathlib import Path

import psutil

import agents_tk.cli

# Other projects choose their ways as they are imported, and have Windows' own there.
if sys.argv[1] == "mcp":
    import mcp.server  # noqa: F401
elif sys.argv[1] != "control":
    import multiprocessing.synchronize  # noqa: F401

    import gymnasium  # noqa: F401
    import keras  # noqa: F401


def locking(descriptor, mode, size, lockf=os.lockf, modes=(os.F_ULOCK, os.F_TLOCK)):
    # POSIX locks only a file that is open for writing. Closing one would let go of the lock.
    kept.append(writable := os.open(f"/proc/self/fd/{descriptor}", os.O_WRONLY))
    try:
        lockf(writable, modes[bool(mode)], size)
    except OSError:
        raise PermissionError(errno.EACCES, "Permission denied") from None


def socketpair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        one = socket.create_connection(listener.getsockname())
        return one, listener.accept()[0]


def unless_open(function):
    def call(*paths, **options):
        # `tempfile` has another way there to make a file with no name.
        is_exempt = options or inspect.currentframe().f_back.f_globals["__name__"] == "tempfile"
        opened = [] if is_exempt else [Path(x.path) for x in this.open_files() if x.fd not in kept]
        if any(x.is_relative_to(Path(path).resolve()) for x in opened for path in paths):
            raise PermissionError(errno.EACCES, "The file is being used", paths[0])
        return function(*paths, **options)

    return call


def open_no_folder(path, flags, *more, call=os.open, **options):
    # `shutil.rmtree` does open folders here, which it does not there.
    if os.path.isdir(path) and inspect.currentframe().f_back.f_globals["__name__"] != "shutil":
        raise PermissionError(errno.EACCES, "Permission denied", path)
    return call(path, flags, *more, **options)


kept, this = [], psutil.Process()
sys.platform, socket.socketpair, os.open = "win32", socketpair, open_no_folder
sys.modules["fcntl"] = sys.modules["resource"] = None
sys.modules["msvcrt"] = types.SimpleNamespace(locking=locking, LK_UNLCK=0, LK_NBLCK=2)
os.rename, os.replace, os.unlink = map(unless_open, (os.rename, os.replace, os.unlink))
for module, names in {
    socket: "AF_UNIX",
    signal: "SIGKILL SIGHUP SIGALRM SIGCHLD alarm pthread_kill pthread_sigmask",
    os: "lockf F_TLOCK F_TEST fork register_at_fork killpg setsid getuid geteuid fchmod symlink "
    "posix_fallocate O_NOFOLLOW O_DIRECTORY",
}.items():
    for name in names.split():
        delattr(module, name)
agents_tk.cli.main()
