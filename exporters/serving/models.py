"""The versions of one model that are being served, kept in step with its base folder."""

import contextlib
import gc
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, status_pb2
from tensorflow_serving.apis.model_pb2 import ModelSpec

from exporters.formats import SAVED_MODEL_FILE
from exporters.formats.manifest import require_unchanged
from exporters.formats.versions import numbered
from exporters.runtime.graph_session import Arrays, GraphSession, dtype_of, shape_of
from exporters.runtime.signatures import GREEDY_SIGNATURE
from exporters.saving import warm_up
from exporters.serving import running
from exporters.serving.limits import invalid, not_found

_State = get_model_status_pb2.ModelVersionStatus
_LARGEST_VERSION = 2**63 - 1
_log = logging.getLogger(__name__)


class Target(NamedTuple):
    """The signature that a request has asked for."""

    model: GraphSession
    spec: ModelSpec  # With the version and the signature filled in.

    @property
    def inputs(self) -> Mapping[str, Any]:
        return self.model.signatures[self.spec.signature_name].inputs

    def require_inputs(self, names: Collection[str]) -> None:
        """Raises unless these are the signature's inputs."""
        missing, extra = set(self.inputs) - set(names), set(names) - set(self.inputs)
        if missing or extra:
            problem = f"Missing input: {min(missing)}" if missing else f"Extra input: {min(extra)}"
            raise invalid(f"{problem}. The signature takes {sorted(self.inputs)}.")

    def require_shape(self, name: str, shape: tuple[int, ...]) -> None:
        """Raises unless the input may have this shape. Other people's graphs do not check."""
        tensor = self.inputs[name]
        if not tf.TensorShape(tensor.tensor_shape).is_compatible_with(shape):
            sizes = ", ".join("batch" if n is None else str(n) for n in shape_of(tensor))
            raise invalid(
                f"The input {name} must be {dtype_of(tensor)} of shape [{sizes}]. "
                f"Received: shape {list(shape)}"
            )

    def predict(self, inputs: Arrays) -> Arrays:
        """Runs the signature."""
        return running.run(self.model, self.spec.signature_name, inputs)


class Models:
    """Loads and unloads in `poll`, on one thread. Any thread may call the other methods."""

    def __init__(
        self, base: Path, name: str, labels: Mapping[str, int], all_versions: bool
    ) -> None:
        self._base, self._name, self._labels, self._all_versions = base, name, labels, all_versions
        # Replaced whole and never changed, so that a request needs no lock.
        self._live: dict[int, GraphSession] = {}
        self._states: dict[int, Any] = {}
        self._failed_files: dict[int, Any] = {}
        self._loaded_files: dict[int, int] = {}

    def poll(self) -> None:
        """Serves the newest version that loads, or all that do. A new one warms up first."""
        live: dict[int, GraphSession] = {}
        folders = {n: path for n, path in numbered(self._base).items() if n <= _LARGEST_VERSION}
        for number, folder in reversed(folders.items()):
            if number in self._live:
                self._warn_if_replaced(number, folder)
            if model := self._live.get(number) or self._load(number, folder):
                live[number] = model
                if not self._all_versions:
                    break
        # With nothing to take its place, a version stays, even if its files have gone.
        if live and live != self._live:
            before, self._live = set(self._live), live
            for number in sorted(before ^ set(live)):
                self._note(number, _State.AVAILABLE if number in live else _State.END)
                _log.info(f"Version {number} is {'live' if number in live else 'unloaded'}.")
            # A graph is a cycle of objects, which may hold a great deal outside Python.
            gc.collect()

    def find(self, spec: ModelSpec) -> Target:
        """Returns the version and the signature that `spec` names."""
        number, model = self._version(spec)
        name = spec.signature_name or GREEDY_SIGNATURE
        if name not in model.signatures:
            message = f"There is no signature {name!r}. The model has {list(model.signatures)}."
            raise tf.errors.FailedPreconditionError(None, None, message)
        found = ModelSpec(name=self._name, version={"value": number}, signature_name=name)
        return Target(model, found)

    def metadata(self, spec: ModelSpec) -> Any:
        """Returns a version's signatures."""
        number, model = self._version(spec)
        response = get_model_metadata_pb2.GetModelMetadataResponse(
            model_spec=ModelSpec(name=self._name, version={"value": number})
        )
        signatures = get_model_metadata_pb2.SignatureDefMap(signature_def=model.signatures)
        response.metadata["signature_def"].Pack(signatures)
        return response

    def status(self, spec: ModelSpec) -> Any:
        """Returns the state of one version, or of all that have been tried, from the newest."""
        self._require_name(spec)
        states, asked = self._states, spec.version.value if spec.HasField("version") else None
        numbers = [number for number in sorted(states, reverse=True) if asked in (None, number)]
        if not numbers:
            which = "any versions" if asked is None else f"version {asked}"
            raise not_found(f"Could not find {which} of model {self._name}")
        return get_model_status_pb2.GetModelStatusResponse(
            model_version_status=[states[number] for number in numbers]
        )

    def _version(self, spec: ModelSpec) -> tuple[int, GraphSession]:
        self._require_name(spec)
        live = self._live
        number = spec.version.value if spec.HasField("version") else max(live, default=None)
        if spec.HasField("version_label"):
            if spec.version_label not in self._labels:
                raise invalid(
                    f"There is no label {spec.version_label!r}. There are {list(self._labels)}."
                )
            number = self._labels[spec.version_label]
        if number not in live:
            wanted = "A version" if number is None else f"Version {number}"
            raise not_found(
                f"{wanted} of {self._name} is not live. The live ones are {list(live)}."
            )
        return number, live[number]

    def _require_name(self, spec: ModelSpec) -> None:
        if not spec.name:
            raise invalid(f"The request names no model. This server has {self._name!r}.")
        if spec.name != self._name:
            raise not_found(f"There is no model {spec.name!r}. This server has {self._name!r}.")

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
        files = {(path, path.lstat().st_ctime_ns) for path in folder.rglob("*")}
        if self._failed_files.get(number) == files:
            return None
        self._note(number, _State.LOADING)
        try:
            require_unchanged(folder)
            warm_up.replay(folder, model := GraphSession(folder))
        except Exception as error:  # Whatever is in the folder, the old version must go on.
            self._failed_files[number] = files
            self._note(number, _State.END, str(error) or type(error).__name__)
            _log.warning(f"Version {number} has failed to load: {error}")
            return None
        return model

    def _note(self, number: int, state: int, error: str = "") -> None:
        code = tf.errors.UNKNOWN if error else tf.errors.OK
        status = status_pb2.StatusProto(error_code=code, error_message=error)
        self._states = self._states | {number: _State(version=number, state=state, status=status)}
