"""Saving a policy on another thread, while training goes on."""

import concurrent.futures
import logging
import tempfile
from pathlib import Path
from typing import Any, Self

from exporters.formats import staging, versions
from exporters.formats.staging import FolderName
from exporters.saving.saver import PolicySaver


class AsyncPolicySaver:
    """Wraps a `PolicySaver`, whose other methods it offers too. `with` closes it.

    What is saved is the weights as they were at the call. One save runs at a time, and the next
    waits for it. A save that has failed is logged, and the next call raises its error in place of
    doing its own work.
    """

    def __init__(self, policy_saver: PolicySaver) -> None:
        if not isinstance(policy_saver, PolicySaver):
            raise TypeError(
                f"Wrap the policy in a `PolicySaver` first. Received: {type(policy_saver).__name__}"
            )
        self._saver = policy_saver
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "policy-saver")
        self._running: concurrent.futures.Future[None] | None = None
        self._closed = False

    def save(self, export_dir: FolderName, blocking: bool = False) -> None:
        """Copies the weights, and returns before the policy is written unless `blocking`."""
        self._take_turn()
        folder, snapshot = versions.own_folder(export_dir).absolute(), tempfile.TemporaryDirectory()
        write = self._saver.writer(None, {}, Path(snapshot.name))

        def finish() -> None:
            try:
                with snapshot:
                    staging.place(folder, write)
            except Exception as error:
                logging.getLogger(__name__).error(f"Saving to '{folder}' has failed: {error}")
                raise

        self._running = self._thread.submit(finish)
        if blocking:
            self.flush()

    def save_checkpoint(self, export_dir: FolderName, blocking: bool = False) -> None:
        """Writes only `variables/`. That is just a copy of the weights, so it is done at once."""
        self._take_turn()
        self._saver.save_checkpoint(export_dir)

    def flush(self) -> None:
        """Waits until every save is on disk."""
        running, self._running = self._running, None
        if running:
            running.result()

    def close(self) -> None:
        """Flushes, and ends the thread."""
        self._closed = True
        self._thread.shutdown()
        self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._saver, name)
        if name.startswith(("export", "register")):
            self.flush()  # These would change or write the object that is being saved.
        return attribute

    def _take_turn(self) -> None:
        if self._closed:
            raise ValueError("This AsyncPolicySaver is closed. Make a new one.")
        self.flush()
