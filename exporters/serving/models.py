"""The models that are being served, and which of their versions a request asks for."""

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import grpc
import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2
from tensorflow_serving.apis.model_pb2 import ModelSpec

from exporters.formats.routes import label_model
from exporters.runtime.graph_session import GraphSession, dtype_of, shape_of
from exporters.runtime.interface import GREEDY_SIGNATURE, Arrays
from exporters.serving import running
from exporters.serving.limits import invalid, not_found
from exporters.serving.loading import LoadedModel
from exporters.serving.metrics import Metrics

_CODE_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}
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
    """Loads and unloads in `poll`, on one thread. Any thread may call the other methods.

    Args:
        read_config: Returns the present `ModelServerConfig`.
    """

    def __init__(self, read_config: Callable[[], Any]) -> None:
        self._read_config, self._metrics = read_config, Metrics()
        self._models: dict[str, LoadedModel] = {}

    def poll(self) -> None:
        """Follows the config, and then each model's folder."""
        configs, known = self._read_config().model_config_list.config, self._models
        self._models = {x.name: known.get(x.name) or LoadedModel(x) for x in configs}
        for config in configs:
            (model := self._models[config.name]).config = config
            try:
                model.poll()
            except OSError as error:  # A folder may go while it is being read.
                _log.warning(f"Cannot read the versions of {config.name}: {error}")

    def live(self) -> dict[str, int]:
        """Returns the version that each model gives to a plain request, or 0."""
        return {name: max(x.sessions, default=0) for name, x in self._models.items()}

    def metrics_page(self) -> str:
        """Returns the metrics, for Prometheus."""
        return self._metrics.page(self.live())

    @contextlib.contextmanager
    def counting(self, spec: ModelSpec, entrypoint: str) -> Iterator[None]:
        """Counts a predict request, whose version `find` will have filled into `spec`."""
        started, code = time.perf_counter(), tf.errors.INTERNAL
        try:
            yield
            code = tf.errors.OK
        except tf.errors.OpError as error:
            code = error.error_code
            raise
        finally:
            # A client must not be able to make up any number of names.
            name = spec.name if spec.name in self._models else ""
            seconds = time.perf_counter() - started
            self._metrics.add(name, entrypoint, _CODE_NAMES[code], spec.version.value, seconds)

    def find(self, spec: ModelSpec) -> Target:
        """Returns the version and the signature that `spec` names, and fills both into it."""
        number, model = self._version(spec)
        name = spec.signature_name or GREEDY_SIGNATURE
        if name not in model.signatures:
            message = f"There is no signature {name!r}. The model has {list(model.signatures)}."
            raise tf.errors.FailedPreconditionError(None, None, message)
        spec.version.value, spec.signature_name = number, name
        return Target(model, spec)

    def metadata(self, spec: ModelSpec) -> Any:
        """Returns a version's signatures."""
        number, model = self._version(spec)
        response = get_model_metadata_pb2.GetModelMetadataResponse(
            model_spec=ModelSpec(name=spec.name, version={"value": number})
        )
        signatures = get_model_metadata_pb2.SignatureDefMap(signature_def=model.signatures)
        response.metadata["signature_def"].Pack(signatures)
        return response

    def status(self, spec: ModelSpec) -> Any:
        """Returns the state of one version, or of all that have been tried, from the newest."""
        states = self._model(spec).states
        asked = spec.version.value if spec.HasField("version") else None
        numbers = [number for number in sorted(states, reverse=True) if asked in (None, number)]
        if not numbers:
            which = "any versions" if asked is None else f"version {asked}"
            raise not_found(f"Could not find {which} of model {spec.name}")
        return get_model_status_pb2.GetModelStatusResponse(
            model_version_status=[states[number] for number in numbers]
        )

    def _version(self, spec: ModelSpec) -> tuple[int, GraphSession]:
        model = self._model(spec)
        live, labels = model.sessions, model.config.version_labels
        number = spec.version.value if spec.HasField("version") else max(live, default=None)
        if spec.HasField("version_label"):
            if (label := spec.version_label) not in labels:
                if (other := label_model(spec.name, label)) in self._models:
                    raise invalid(f"The label {label!r} is a model of its own: ask for {other}.")
                raise invalid(
                    f"There is no label {label!r}. There are {list(labels)}, and the models "
                    f"{list(self._models)}."
                )
            number = labels[label]
        if number not in live:
            wanted = "A version" if number is None else f"Version {number}"
            raise not_found(f"{wanted} of {spec.name} is not live. The live ones are {list(live)}.")
        return number, live[number]

    def _model(self, spec: ModelSpec) -> LoadedModel:
        models = self._models
        if not spec.name:
            raise invalid(f"The request names no model. This server has {list(models)}.")
        if spec.name not in models:
            raise not_found(f"There is no model {spec.name!r}. This server has {list(models)}.")
        return models[spec.name]
