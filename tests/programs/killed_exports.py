"""Kills exports at calls that are spread over the whole of one. Usage: BASE COUNT."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import tensorflow_serving.apis.prediction_log_pb2  # noqa: F401 (once, and not in each child)

import exporters
from tests.toy_policies import Multiplier

base, count = Path(sys.argv[1]), int(sys.argv[2])
# Only the first of these can be told from the many before it by what is on disk.
PLACES = ("exporters", "saved_model/save.py", "file_io.py", "pathlib", "shutil")


def export(fatal_call, pipe):
    """Counts the calls in the code that writes, and dies at one of them."""
    saver, calls = exporters.PolicySaver(Multiplier()), 0

    def watch(frame, event, argument):
        nonlocal calls
        if any(place in frame.f_code.co_filename for place in PLACES):
            calls += 1
            if calls == fatal_call:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.settrace(watch)
    saver.export(base)
    os.write(pipe, str(calls).encode())


def in_child(fatal_call):
    """TensorFlow has started no thread here yet, so a fork is safe, and spares the import."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        export(fatal_call, writer)
        os._exit(0)
    os.close(writer)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), os.read(reader, 20)


in_child(None)  # Each later export then has a live version to be compared with.
total = int(in_child(None)[1])
killed = left_files = 0
for fraction in np.linspace(0.01, 1, count):
    killed += in_child(int(fraction * total))[0] == -signal.SIGKILL
    left_files += any(base.glob(".staging-*/*"))
print(json.dumps({"killed": killed, "left_files": left_files}))
