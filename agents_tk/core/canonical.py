"""Naming a traced function after what it computes.

TensorFlow's own names hold counters, which differ in each trace. It keeps each XLA program under
its function's name until the process ends, so equal traces would each be compiled and kept.
"""

import hashlib
from typing import Any

from exporters.runtime.internals import function_definition

# They hold counters, and matter only to gradients and messages.
_UNUSED = (
    "_gradient_op_type",
    "_user_specified_name",
    "backward_function_name",
    "forward_function_name",
)


def definitions(function: Any) -> list[Any]:
    """Returns the `FunctionDef`s of all that a concrete function calls, and last its own.

    Two that have the same name are equal.
    """
    found: dict[str, Any] = {}
    _add(function.name.decode(), found)
    return list(found.values())


def _add(name: str, found: dict[str, Any]) -> str:
    """Returns the function's new name."""
    if name not in found:
        function = function_definition(name)
        for node in function.node_def:
            # The map's own order changes from trace to trace, and twins are numbered as met.
            for _, value in sorted(node.attr.items()):
                if (kind := value.WhichOneof("value")) in ("func", "list"):
                    for called in [value.func] if kind == "func" else value.list.func:
                        called.name = called.name and _add(called.name, found)
        _rename_parts(function)
        digest = hashlib.sha256(function.SerializeToString(deterministic=True))
        stem = f"agents_tk_{digest.hexdigest()[:32]}"
        # Twins stay apart. TensorFlow edits a loop's body in place, and crashes on a shared one.
        twins = sum(x.signature.name.startswith(stem) for x in found.values())
        function.signature.name = f"{stem}_{twins}"
        found[name] = function
    return found[name].signature.name


def _rename_parts(function: Any) -> None:
    signature = function.signature
    names = {x.name: f"input_{place}" for place, x in enumerate(signature.input_arg)}
    names |= {x.name: f"{x.op}_{place}" for place, x in enumerate(function.node_def)}

    def renamed(source: str) -> str:
        node, colon, output = source.partition(":")
        return names[node] + colon + output

    for holder in (function, *function.arg_attr.values(), *function.node_def):
        for key in _UNUSED:
            if key in holder.attr:
                del holder.attr[key]
    for node in function.node_def:
        # The order of control inputs is arbitrary.
        after = sorted(f"^{names[x[1:]]}" for x in node.input if x[0] == "^")
        node.input[:] = [renamed(x) for x in node.input if x[0] != "^"] + after
        node.name = names[node.name]
        node.ClearField("experimental_debug_info")
        if "_class" in node.attr:  # The nodes whose device it shares.
            beside = node.attr["_class"].list.s
            known = filter(None, (names.get(x.decode().removeprefix("loc:@")) for x in beside))
            beside[:] = sorted(f"loc:@{x}".encode() for x in known)
    for argument in signature.input_arg:
        argument.name = names[argument.name]
    results = [renamed(function.ret[x.name]) for x in signature.output_arg]
    effects = sorted(names[x] for x in function.control_ret.values())
    function.ret.clear()
    function.control_ret.clear()
    for place, (argument, result) in enumerate(zip(signature.output_arg, results, strict=True)):
        argument.name = f"output_{place}"
        function.ret[argument.name] = result
    function.control_ret.update({x: x for x in effects})
    signature.name, signature.control_output[:] = "", effects
