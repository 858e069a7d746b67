"""New processes that are spared the import of TensorFlow: forks of one that has done only that."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tensorflow", "keras", "gymnasium"])


def forked(*arguments, cwd=".", check=True):
    """Runs `-c CODE`, `-m MODULE` or a script, with its arguments, as `python` would."""
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [Path(scratch, name) for name in ("stdout", "stderr")]
        process = _CONTEXT.Process(target=_run, args=[arguments, cwd, outputs])
        process.start()
        process.join(600)
        process.kill()
        texts = [path.read_text() for path in outputs]
    assert not (check and process.exitcode != 0), "".join(texts)
    return subprocess.CompletedProcess(arguments, process.exitcode, *texts)


def _run(arguments, cwd, outputs):
    os.chdir(cwd)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    first, *rest = arguments
    sys.argv = rest if first in ("-c", "-m") else arguments
    if first == "-c":
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        runpy.run_module(rest[0], run_name="__main__")
    else:
        runpy.run_path(first, run_name="__main__")
