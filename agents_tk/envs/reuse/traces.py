"""What a compiled env computes, so that one which has not changed is not compiled again."""

import hashlib
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from agents_tk.core.tensors import map_nest
from agents_tk.core.types import Nest, Seed
from agents_tk.envs.batches.auto_reset import AutoReset
from agents_tk.envs.reuse.origins import Same


def trace(env: AutoReset) -> list[Any]:
    """Returns a value that is equal for envs with the same ops, constants and variables."""

    def play(action: Nest, first_seed: Seed, seed: Seed) -> Nest:
        start = env.reset(first_seed)
        return start, env.step(start[0], action, seed)

    action = map_nest(lambda x: tf.TensorSpec((env.num_envs, *x.shape), x.dtype), env.spec.action)
    seed = tf.TensorSpec((2,), tf.int32)
    function = tf.function(play, autograph=False).get_concrete_function(action, seed, seed)
    library = {x.signature.name: x for x in function.graph.as_graph_def().library.function}
    captures = [
        Same(x)
        if x.dtype in (tf.resource, tf.variant)
        else _hash(tf.io.serialize_tensor(x).numpy())
        for x in function.captured_inputs
    ]
    structure = repr(map_nest(lambda _: None, function.structured_outputs))
    return [_digest(function.function_def, library, {}), structure, *captures]


def _digest(function: Any, library: Mapping[str, Any], known: dict[str, bytes]) -> bytes:
    """Names hold counters that differ in each trace, so places and contents stand for them."""
    signature = function.signature
    places = {x.name: i for i, x in enumerate([*signature.input_arg, *function.node_def])}

    def source(name: str) -> tuple[bool, int, str]:
        node, _, output = name.removeprefix("^").partition(":")
        return name.startswith("^"), places[node], output

    def content(value: Any) -> Any:
        if not (names := [x.name for x in (value.func, *value.list.func) if x.name]):
            return _hash(value.SerializeToString(deterministic=True))
        for name in set(names) - known.keys():
            known[name] = _digest(library[name], library, known)
        return [known[name] for name in names]

    parts: list[Any] = [[x.type for x in signature.input_arg]]
    for node in function.node_def:
        settings = [(key, content(node.attr[key])) for key in sorted(node.attr) if key[0] != "_"]
        # The order of control inputs is arbitrary.
        inputs = sorted(map(source, node.input), key=lambda x: x if x[0] else (False,))
        parts.append((node.op, inputs, settings))
    parts.append([source(function.ret[x.name]) for x in signature.output_arg])
    return _hash(repr(parts).encode())


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
