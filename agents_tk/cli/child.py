"""`agents-tk` as another command starts it: it stops once its standard input closes."""

import os
import signal
import threading
import time

from agents_tk.cli import main
from agents_tk.runs.children import GRACE_SECONDS

# For a second signal to end what the first has not, along with the env's workers.
_LAST_SECONDS = 10


def _stop_with(pipe: int) -> None:
    os.read(pipe, 1)
    for seconds in (GRACE_SECONDS, _LAST_SECONDS):
        signal.raise_signal(signal.SIGTERM)  # On Windows, `os.kill` would let no handler run.
        time.sleep(seconds)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_stop_with, args=[os.dup(0)], daemon=True).start()
    # An env that reads its input must not wait on that pipe.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    main()
