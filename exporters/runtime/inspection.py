"""Describing an export to a person."""

import json
import shlex
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from exporters.formats import versions
from exporters.formats.manifest import CHECKSUMS, CHOICES, MANIFEST, MAY_BE_MISSING, read_manifest
from exporters.formats.models_config import default_name
from exporters.formats.specs import ArraySpec, PolicySpec
from exporters.formats.terminal import printable
from exporters.formats.wrapper_stack import EXPECTED, FOLDED, STACK
from exporters.runtime import calling
from exporters.runtime.graph_session import GraphSession, dtype_of, shape_of
from exporters.runtime.interface import (
    ACTION_SIGNATURE,
    GREEDY_SIGNATURE,
    input_specs,
    output_specs,
)
from exporters.runtime.loader import open_export

# A longer request, such as an image's, is made by a line of Python and piped in.
_LONGEST_INLINE = 256
_UNLISTED = CHECKSUMS, STACK, CHOICES, MAY_BE_MISSING, "env_data"


def describe(path: Path) -> str:
    """Returns what made an export, its specs and signatures, and how to serve and call it."""
    folder = versions.find_version(path)
    model, specs = open_export(folder)
    spec, _ = calling.describe(model, specs)
    is_numbered = folder in versions.numbered(folder.parent).values()
    name = default_name(folder.resolve().parent if is_numbered else folder)
    made = dict(read_manifest(folder))
    made |= made.pop("versions", {})
    made = {key: value for key, value in made.items() if key not in _UNLISTED}
    wrappers = _wrappers(made.pop(FOLDED, []), made.pop(EXPECTED, []))
    sections = {
        f"Policy '{folder}'": _table(made) or ["Saved by TF-Agents"],
        "Takes": _table(dict(input_specs(spec))),
        "Returns": _table(dict(output_specs(spec))),
        **wrappers,
        **{f"Signature {key}": _tensors(value) for key, value in model.signatures.items()},
        "Serve and call it": [
            f"agents-tk serve {shlex.quote(str(path))} --name {name}",
            _curl(model, spec, f"http://127.0.0.1:8501/v1/models/{name}:predict"),
        ],
    }
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items())


def _wrappers(folded: list[str], expected: list[dict[str, Any]]) -> dict[str, list[str]]:
    numbered = {
        f"{place}. {x['name']}": f"changes the {x['changes']}"
        + (f"; its numbers are in {MANIFEST.as_posix()}" if "scale" in x else "")
        for place, x in enumerate(expected, 1)
    }
    sections = {
        "Applies these wrappers itself": _table({", ".join(folded): ""} if folded else {}),
        "Expects the client to apply these wrappers, from the env outwards": _table(numbered),
    }
    return {title: lines for title, lines in sections.items() if lines}


def _table(rows: dict[str, Any]) -> list[str]:
    width = max(map(len, rows), default=0)
    lines = [f"{key:{width}}  {value}".rstrip() for key, value in rows.items() if value is not None]
    return list(map(printable, lines))


def _tensors(signature: Any) -> list[str]:
    sides = {"in ": signature.inputs, "out": signature.outputs}
    return _table(
        {
            f"{side} {key}": f"{tf.as_dtype(tensors[key].dtype).name}{list(shape_of(tensors[key]))}"
            for side, tensors in sides.items()
            for key in sorted(tensors)
        }
    )


def _curl(model: GraphSession, spec: PolicySpec, url: str) -> str:
    signature = GREEDY_SIGNATURE if GREEDY_SIGNATURE in model.signatures else ACTION_SIGNATURE
    known, fills = dict(input_specs(spec)), {}
    for key, tensor in sorted(model.signatures[signature].inputs.items()):
        shape, dtype = [size or 1 for size in shape_of(tensor)], dtype_of(tensor)
        if key in known and known[key].categories:
            fills[key] = shape, known[key].categories[0]
        elif dtype.kind == "O" or dtype.kind == "b" or "mask" in key:
            fills[key] = shape, "" if dtype.kind == "O" else dtype.type(1).item()
        else:
            leaf = known.get(key, ArraySpec((), dtype))
            fills[key] = shape, dtype.type(np.clip(0, leaf.minimum, leaf.maximum).max()).item()
    head = {} if signature == GREEDY_SIGNATURE else {"signature_name": signature}
    if sum(np.prod(shape) for shape, _ in fills.values()) <= _LONGEST_INLINE:
        inputs = {key: np.full(*fill).tolist() for key, fill in fills.items()}
        return f"curl -d {shlex.quote(json.dumps(head | {'inputs': inputs}))} {url}"
    lists = [
        f"{json.dumps(key)}: {'[' * len(shape)}{value!r}{''.join(f'] * {n}' for n in shape[::-1])}"
        for key, (shape, value) in fills.items()
    ]
    script = (
        f'import json; print(json.dumps({json.dumps(head)} | {{"inputs": {{{", ".join(lists)}}}}}))'
    )
    return f"python3 -c {shlex.quote(script)} | curl -d @- {url}"
