"""Whether the clients of a base folder's live version could go on with another."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from exporters.formats import SAVED_MODEL_FILE, versions
from exporters.formats.manifest import CHOICES, MAY_BE_MISSING, read_manifest
from exporters.formats.specs import ArraySpec, PolicySpec
from exporters.formats.wrapper_stack import EXPECTED, FOLDED, WrapperStack
from exporters.runtime.graph_session import dtype_of, shape_of
from exporters.runtime.interface import (
    ACTION_SIGNATURE,
    GREEDY_SIGNATURE,
    input_specs,
    output_specs,
)
from exporters.runtime.internals import SavedModel
from exporters.saving.folding import served_spec
from exporters.tf_agents.legacy_acting import legacy_spec
from exporters.tf_agents.spec_file import read_policy_specs, specs_of

# What a client relies on, in words, by what it is about.
Terms = dict[str, str]
_MISSING = "the answer to a missing"
_EXPORT = "This policy is not exported"
_WRAPPERS = "the list of wrappers that the client applies"


def values_record(spec: PolicySpec) -> dict[str, Any]:
    """Returns the actions' categories and the inputs that may be missing, if there are any."""
    record = {
        CHOICES: {name: list(x.categories) for name, x in output_specs(spec) if x.categories},
        MAY_BE_MISSING: [name for name, x in input_specs(spec) if x.fill is not None],
    }
    return {key: x for key, x in record.items() if x}


def require_same_spec(base: Path, spec: PolicySpec, wrappers: WrapperStack) -> None:
    """Raises if an export of such a policy would be refused. It needs no trace."""
    if live := _live(base):
        # What a user's own wrapper changes may not have shown yet.
        expected = read_manifest(live).get(EXPECTED, [])
        wrappers = wrappers.with_changes([(x["name"], x["changes"]) for x in expected])
        record = wrappers.record() | values_record(spec)
        ours = _terms(legacy_spec(specs_of(served_spec(spec, wrappers))), record)
        _compare(live, ours, {}, _EXPORT)


def require_same(base: Path, folder: Path, subject: str = _EXPORT) -> None:
    """Raises unless the version in `folder` takes and gives what the live one does."""
    if live := _live(base):
        _compare(live, _read_terms(folder), _read_signatures(folder), subject)


def _live(base: Path) -> Path | None:
    """Returns the newest version that a server could load."""
    for folder in reversed(versions.numbered(base).values()):
        try:
            _read_terms(folder), _read_signatures(folder)
        except (DecodeError, IndexError, OSError, ValueError):
            continue
        return folder
    return None


def _compare(live: Path, ours: Terms, signatures: Mapping[str, Terms], subject: str) -> None:
    theirs = _read_terms(live)
    if read_manifest(live).get("format_version", 1) == 1:
        # It says nothing of wrappers, and left them all to the client.
        theirs[_WRAPPERS], theirs[FOLDED] = ours[_WRAPPERS], ""
        if ours[FOLDED]:
            theirs[_WRAPPERS] = ", ".join(filter(None, [ours[_WRAPPERS], ours[FOLDED]]))
    # No client minds that one more input may be missing.
    ours = {key: x for key, x in ours.items() if key in theirs or not key.startswith(_MISSING)}
    pairs = [(theirs | {FOLDED: ""}, ours | {FOLDED: ""})]
    pairs += [
        (x, signatures.get(name, {})) for name, x in _read_signatures(live).items() if signatures
    ]
    for old, new in pairs:
        for key in sorted(old.keys() | new.keys()):
            if old.get(key) != new.get(key):
                raise ValueError(
                    f"{subject}, since it would break the clients of '{live}': "
                    f"{key} is {old.get(key, 'absent') or 'empty':.500} there, and "
                    f"{new.get(key, 'absent') or 'empty':.500} here. Use another base folder, or "
                    "pass `allow_changes=True`, or `--allow-changes` on the command line."
                )


def _read_terms(folder: Path) -> Terms:
    return _terms(legacy_spec(read_policy_specs(folder)), read_manifest(folder))


def _terms(spec: PolicySpec, manifest: Mapping[str, Any]) -> Terms:
    # The bounds of a measured input are no rule: values past them are served.
    inputs = {
        f"the input `{name}`": str(x if x.bounded and x.dtype.kind != "f" else _plain(x))
        for name, x in input_specs(spec)
    }
    inputs |= {f"{_MISSING} `{x}`": "an action" for x in manifest.get(MAY_BE_MISSING, [])}
    outputs = {f"the output `{name}`": _in_full(x) for name, x in output_specs(spec)}
    # Masks and probabilities go by their order.
    outputs |= {
        f"the list of choices for `{k}`": str(x) for k, x in manifest.get(CHOICES, {}).items()
    }
    expected = ", ".join(x["name"] for x in manifest.get(EXPECTED, []))
    return inputs | outputs | {_WRAPPERS: expected, FOLDED: ", ".join(manifest.get(FOLDED, []))}


def _plain(spec: ArraySpec) -> ArraySpec:
    return ArraySpec(spec.shape, spec.dtype)


def _in_full(spec: ArraySpec) -> str:
    return f"{spec.dtype}{list(spec.shape)} in {spec.minimum.tolist()} to {spec.maximum.tolist()}"


def _read_signatures(folder: Path) -> dict[str, Terms]:
    graph = SavedModel.FromString((folder / SAVED_MODEL_FILE).read_bytes()).meta_graphs[0]
    return {
        name: {
            f"the {side} `{key}` of `{name}`": f"{dtype_of(x)}{list(shape_of(x))}"
            for side, tensors in (("input", signature.inputs), ("output", signature.outputs))
            for key, x in tensors.items()
        }
        for name, signature in graph.signature_def.items()
        if name in (GREEDY_SIGNATURE, ACTION_SIGNATURE)
    }
