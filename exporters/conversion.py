"""An export's greedy policy as one LiteRT or ONNX file."""

import importlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from exporters import staging, verification
from exporters.acting import Run
from exporters.graph_session import Arrays, plainly_named, shape_of
from exporters.loader import open_export, policy_spec_of
from exporters.quiet import without_advice
from exporters.signatures import DESCRIBE_SIGNATURE, GREEDY_SIGNATURE
from exporters.versions import find_version

ONNX_OPSET = 18


class Format(NamedTuple):
    suffix: str
    packages: tuple[str, ...]
    convert: Callable[[Path], bytes]
    load: Callable[[bytes], Run]


def convert_policy(path: str | os.PathLike[str], out: str | os.PathLike[str], format: str) -> str:
    """Converts an export's greedy policy, checks its answers, and returns the path of the file.

    Args:
        path: A version folder, or a base folder, from which the newest version is taken.
        out: The file to write. A folder, or a name with no suffix, gets `policy.tflite` or
            `policy.onnx` inside it.
        format: "litert" or "onnx". Each needs the extra of that name.
    """
    kind, file = require_format(format), Path(out).expanduser()
    if file.is_dir() or not file.suffix:
        file /= f"policy{kind.suffix}"
    if file.suffix != kind.suffix:
        raise ValueError(
            f"The name of a {format} file must end in {kind.suffix}. Received: '{out}'"
        )
    parent = staging.local_folder(out if "://" in str(out) else file.parent)
    model, specs = open_export(folder := find_version(Path(path).expanduser()))
    if DESCRIBE_SIGNATURE not in model.signatures:
        raise ValueError(f"'{folder}' was saved by TF-Agents. Convert it where that is installed.")
    rows = shape_of(next(iter(model.signatures[GREEDY_SIGNATURE].inputs.values())))[0]
    questions = verification.make_questions(policy_spec_of(model, specs), rows)
    exam = verification.Exam(questions, model.call(GREEDY_SIGNATURE, questions))
    try:
        with without_advice(), plainly_named(folder) as source:
            content = kind.convert(source)
        outputs = kind.load(content)(questions, True)
    except Exception as error:  # Neither the converters nor the runtimes have a base class.
        ops = sorted(set(re.findall(r"(?:'tf\.|Tensorflow op \[.*: )(\w+)", str(error))))
        cause = f"it has no builtin op for {', '.join(ops)}" if ops else str(error)[:500]
        raise ValueError(
            f"The policy cannot run in {format}: {cause}. "
            "Use other layers, and float32 in the layers and the spaces."
        ) from error
    verification.mark(exam, outputs, f"The {format} model")
    staging.place(parent, lambda scratch: (scratch / file.name).write_bytes(content))
    return str(file)


def require_format(name: str) -> Format:
    """Returns a format whose packages are installed."""
    if name not in FORMATS:
        raise ValueError(f"`format` must be one of {list(FORMATS)}. Received: {name!r}")
    try:
        for package in FORMATS[name].packages:
            importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f'This needs the `{name}` extra: pip install "agents-tk[{name}]"'
        ) from error
    return FORMATS[name]


def _to_litert(folder: Path) -> bytes:
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder), [GREEDY_SIGNATURE])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    return converter.convert()


def _load_litert(content: bytes) -> Run:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(model_content=content).get_signature_runner(GREEDY_SIGNATURE)
    return lambda inputs, _: runner(**inputs)


def _to_onnx(folder: Path) -> bytes:
    import onnx
    import tf2onnx

    model = tf.saved_model.load(str(folder))
    signature = model.signatures[GREEDY_SIGNATURE]
    specs = dict(sorted(signature.structured_input_signature[1].items()))

    def act(*tensors: tf.Tensor) -> dict[str, Any]:
        outputs = signature(**dict(zip(specs, tensors, strict=True)))
        # In ONNX an output cannot have the name of an input.
        return {re.sub("^state", "next_state", name): x for name, x in outputs.items()}

    function = tf.function(act, autograph=False)
    converted, _ = tf2onnx.convert.from_function(function, list(specs.values()), opset=ONNX_OPSET)
    if lacking := [node for node in converted.graph.node if not onnx.defs.has(node.op_type)]:
        raise ValueError(f"it has no builtin op for {lacking[0].op_type}")
    for tensor in (*converted.graph.input, *converted.graph.output):
        if (batch := tensor.type.tensor_type.shape.dim[0]).dim_param:
            batch.dim_param = "batch"
    return converted.SerializeToString()


def _load_onnx(content: bytes) -> Run:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name.removeprefix("next_") for output in session.get_outputs()]

    def run(inputs: Arrays, greedy: bool) -> Arrays:
        return dict(zip(names, session.run(None, inputs), strict=True))

    return run


FORMATS = {
    "litert": Format(".tflite", ("ai_edge_litert",), _to_litert, _load_litert),
    "onnx": Format(".onnx", ("onnxruntime", "tf2onnx"), _to_onnx, _load_onnx),
}
