"""The versions of one model that are loaded, kept in step with its folder."""

import contextlib
import gc
import logging
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow_serving.apis import get_model_status_pb2, status_pb2

from exporters.formats import SAVED_MODEL_FILE
from exporters.formats.manifest import require_unchanged
from exporters.formats.versions import numbered
from exporters.runtime.graph_session import GraphSession
from exporters.saving import warm_up

_State = get_model_status_pb2.ModelVersionStatus
_LARGEST_VERSION = 2**63 - 1
_log = logging.getLogger(__name__)


class LoadedModel:
    """One thread polls it. Its dicts are replaced whole, so that a request needs no lock.

    Attributes:
        config: Its `ModelConfig`.
        sessions: The versions that answer.
        states: A `ModelVersionStatus` for each version that has been tried.
    """

    def __init__(self, config: Any) -> None:
        self.config = config
        self.sessions: dict[int, GraphSession] = {}
        self.states: dict[int, Any] = {}
        self._failed_files: dict[int, Any] = {}
        self._loaded_files: dict[int, int] = {}

    def poll(self) -> None:
        """Serves those of the wanted versions that load. A new one warms up first."""
        policy, found = self.config.model_version_policy, numbered(Path(self.config.base_path))
        folders = {number: x for number, x in found.items() if number <= _LARGEST_VERSION}
        if policy.HasField("specific"):
            folders = {n: x for n, x in folders.items() if n in policy.specific.versions}
        is_limited = policy.WhichOneof("policy_choice") in (None, "latest")
        most = max(policy.latest.num_versions, 1) if is_limited else len(folders)
        # One may have been moved away as it was loading, and it may come back.
        self._failed_files = {n: x for n, x in self._failed_files.items() if n in folders}
        wanted: dict[int, GraphSession] = {}
        for number, folder in reversed(folders.items()):
            if number in self.sessions:
                self._warn_if_replaced(number, folder)
            if session := self.sessions.get(number) or self._load(number, folder):
                wanted[number] = session
                # At once, so that a rollback does not wait for the lower versions to load.
                self._serve({n: x for n, x in self.sessions.items() if n < number} | wanted)
            if len(wanted) == most:
                break
        # With nothing to take its place, a version stays, even if its files have gone.
        if wanted:
            self._serve(wanted)

    def _serve(self, sessions: dict[int, GraphSession]) -> None:
        before, name = set(self.sessions), self.config.name
        leaving = before - set(sessions)
        # Clients choose by the states, which must always name a version that answers.
        self.sessions = self.sessions | sessions
        for number in sessions.keys() - before:
            self._note(number, _State.AVAILABLE)
        for number in leaving:
            self._note(number, _State.END)
        self.sessions = sessions
        if max(sessions) != max(before, default=None):
            _log.info(f"Version {max(sessions)} of {name} is live.")
        if leaving:
            gc.collect()  # A graph is a cycle of objects, which may hold much outside Python.

    def _warn_if_replaced(self, number: int, folder: Path) -> None:
        with contextlib.suppress(OSError):
            written = (folder / SAVED_MODEL_FILE).stat().st_mtime_ns
            if self._loaded_files.setdefault(number, written) != written:
                self._loaded_files[number] = written
                _log.warning(
                    f"Version {number} has changed on disk, but as in TF Serving the one that was "
                    "loaded stays. Export a higher version, or restart the server."
                )

    def _load(self, number: int, folder: Path) -> GraphSession | None:
        """A version that has failed is tried again only when its files change, as a copy's do."""
        files = {(path, path.lstat().st_ctime_ns) for path in (folder, *folder.rglob("*"))}
        if self._failed_files.get(number) == files:
            return None
        self._note(number, _State.LOADING)
        self._loaded_files.pop(number, None)
        try:
            require_unchanged(folder)
            warm_up.replay(folder, session := GraphSession(folder))
        except Exception as error:  # Whatever is in the folder, the old version must go on.
            self._failed_files[number] = files
            self._note(number, _State.END, str(error) or type(error).__name__)
            _log.warning(f"Version {number} of {self.config.name} has failed to load: {error}")
            return None
        return session

    def _note(self, number: int, state: int, error: str = "") -> None:
        code = tf.errors.UNKNOWN if error else tf.errors.OK
        status = status_pb2.StatusProto(error_code=code, error_message=error)
        self.states = self.states | {number: _State(version=number, state=state, status=status)}
