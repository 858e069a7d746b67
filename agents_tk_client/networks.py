"""Running a policy's network, in each of the forms that it travels in."""

import functools
import importlib.util
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from agents_tk_client.spec import Spec

Arrays = Mapping[str, np.ndarray]
# From `observation_0`, `state_0`, `weight_0` and so on, to `scores`, `next_state_0` and so on.
Network = Callable[[Arrays], Arrays]
FORMATS = {"weights": "numpy", "onnx": "onnxruntime", "litert": "ai_edge_litert"}
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, [np.float32])(x / math.sqrt(2))) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


def installed_formats() -> list[str]:
    """Names the forms that this Python can run, from the simplest."""
    return [name for name, package in FORMATS.items() if importlib.util.find_spec(package)]


def load_model(name: str, model: bytes) -> Network:
    """Loads an ONNX or a LiteRT model."""
    if name == "litert":
        from ai_edge_litert.interpreter import Interpreter

        runner = Interpreter(model_content=model).get_signature_runner()
        return lambda inputs: runner(**inputs)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Threads that spin between calls would take the simulator's time.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    takes, gives = (
        [x.name for x in side] for side in (session.get_inputs(), session.get_outputs())
    )
    return lambda inputs: dict(
        zip(gives, session.run(None, {key: inputs[key] for key in takes}), strict=True)
    )


def perceptron(spec: Spec, layers: Sequence[str]) -> Network:
    """Returns the network that plain weights describe."""
    return functools.partial(_run_layers, spec, layers)


def _run_layers(spec: Spec, layers: Sequence[str], inputs: Arrays) -> Arrays:
    values = np.concatenate(list(_columns(spec, inputs)), axis=1, dtype=np.float32)
    weights = (inputs[f"weight_{index}"] for index in range(len(inputs)))
    for layer in layers:
        if layer == "standardize":
            mean, scale, limit = next(weights), next(weights), next(weights)
            values = np.minimum(np.maximum((values - mean) * scale, -limit), limit)
        elif layer == "dense":
            values = values @ next(weights) + next(weights)
        elif layer == "normalize":
            values = (values - values.mean(1, keepdims=True)) * next(weights) / np.sqrt(
                values.var(1, keepdims=True) + np.float32(1e-5)
            ) + next(weights)
        else:
            values = _ACTIVATIONS[layer](values)
    return {"scores": values}


def _columns(spec: Spec, inputs: Arrays) -> Iterator[Any]:
    for index, leaf in enumerate(spec.observation.values()):
        rows = inputs[f"observation_{index}"]
        rows = rows.reshape(len(rows), -1)
        if leaf.choices is None:
            yield rows
        else:
            for column, count in zip(rows.T, leaf.choices.ravel(), strict=True):
                yield column[:, None] == np.arange(count)
