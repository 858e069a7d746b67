"""Acting with an exported policy, from its folder or through a server."""

import json
import os
from pathlib import Path

import numpy as np

from exporters.acting import Actor, Run
from exporters.graph_session import Arrays, GraphSession, Model, shape_of
from exporters.legacy_acting import Specs, legacy_run, legacy_spec, specs_from_signature
from exporters.legacy_functions import ACTION_SIGNATURE
from exporters.manifest import read_manifest
from exporters.signatures import DESCRIBE_SIGNATURE, GREEDY_SIGNATURE, SAMPLE_SIGNATURE
from exporters.spec_file import POLICY_SPECS_PBTXT, read_policy_specs
from exporters.specs import PolicySpec, nests_from_json
from exporters.versions import find_version


def load_policy(path: str | os.PathLike[str]) -> Actor:
    """Loads a policy that this package or TF-Agents saved. Its `act` is the same as an agent's.

    Args:
        path: A version folder, or a base folder, from which the newest version is taken.
    """
    if "://" in str(path):
        raise ValueError(f"'{path}' is not a local folder. For a server, use `connect_policy`.")
    return _actor_of(*open_export(find_version(Path(path).expanduser())))


def connect_policy(url: str, timeout: float = 30.0) -> Actor:
    """Returns a policy that acts through a server, with the same `act` as a local one.

    Args:
        url: `http://HOST:8501/v1/models/NAME` or `grpc://HOST:8500/NAME`, for whichever version
            is the newest at each call. It may go on with `/versions/N` or `/labels/LABEL`.
            `https` and `grpcs` use TLS.
        timeout: The seconds to wait for an answer.
    """
    # Imported here, so that a host that only loads policies needs TensorFlow alone.
    from exporters.serving.clients import open_model

    return _actor_of(open_model(url, timeout))


def open_export(folder: Path) -> tuple[GraphSession, Specs]:
    """Returns a version folder's model and the contents of its spec file."""
    read_manifest(folder)
    if not (folder / POLICY_SPECS_PBTXT).is_file():
        raise FileNotFoundError(
            f"'{folder}' is not a whole exported policy: no {POLICY_SPECS_PBTXT}."
        )
    return GraphSession(folder), read_policy_specs(folder)


def policy_spec_of(model: Model, specs: Specs | None) -> PolicySpec:
    """Returns what `act` takes and gives. `specs` are the spec file's, if that is at hand."""
    if DESCRIBE_SIGNATURE in model.signatures:
        text = model.call(DESCRIBE_SIGNATURE, {"rows": np.zeros(1, np.int32)})["spec"][0]
        return PolicySpec(**nests_from_json(json.loads(text)))
    if ACTION_SIGNATURE in model.signatures:
        return legacy_spec(specs or specs_from_signature(model))
    raise ValueError(
        f"This model is not an exported policy: its signatures are {list(model.signatures)}."
    )


def _actor_of(model: Model, specs: Specs | None = None) -> Actor:
    def run_own(inputs: Arrays, greedy: bool) -> Arrays:
        return model.call(GREEDY_SIGNATURE if greedy else SAMPLE_SIGNATURE, inputs)

    spec, is_own = policy_spec_of(model, specs), DESCRIBE_SIGNATURE in model.signatures
    run = run_own if is_own else legacy_run(model, spec, specs or specs_from_signature(model))
    inputs = model.signatures[GREEDY_SIGNATURE if is_own else ACTION_SIGNATURE].inputs
    batch_size = shape_of(next(iter(inputs.values())))[0]
    return Actor(spec, _in_batches(run, batch_size) if batch_size else run)


def _in_batches(run: Run, size: int) -> Run:
    """Serves any number of rows from a policy that was saved with a fixed `batch_size`."""

    def run_all(inputs: Arrays, greedy: bool) -> Arrays:
        rows = len(next(iter(inputs.values())))
        # The last row also fills the last batch.
        batches = np.minimum(np.arange(-(-rows // size) * size), rows - 1).reshape(-1, size)
        parts = [run({name: x[batch] for name, x in inputs.items()}, greedy) for batch in batches]
        return {name: np.concatenate([part[name] for part in parts])[:rows] for name in parts[0]}

    return run_all
