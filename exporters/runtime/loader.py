"""Acting with an exported policy, from its folder."""

import os
from pathlib import Path

from exporters.formats import POLICY_SPECS_PBTXT
from exporters.formats.manifest import read_manifest, require_unchanged
from exporters.formats.versions import find_version
from exporters.formats.wrapper_stack import STACK, WrapperStack
from exporters.runtime.acting import Actor
from exporters.runtime.calling import describe, is_own, runs_of
from exporters.runtime.devices import find_devices
from exporters.runtime.graph_session import GraphSession
from exporters.tf_agents.legacy_acting import Specs
from exporters.tf_agents.spec_file import read_policy_specs


def load_policy(path: str | os.PathLike[str]) -> Actor:
    """Loads a policy that this package or TF-Agents saved. Its `act` is the same as an agent's.

    Args:
        path: A version folder, or a base folder, from which the live version is taken.
    """
    if "://" in str(path):
        raise ValueError(f"'{path}' is not a local folder. For a server, use `connect_policy`.")
    find_devices()
    model, specs = open_export(folder := find_version(Path(path).expanduser()))
    spec, folded = describe(model, specs)
    run, run_with_info = runs_of(model, spec, specs)
    actor = Actor(spec, run, folded, is_own(model), run_with_info)
    manifest = read_manifest(folder)
    actor.env_notes = {key: x for key, x in manifest.items() if key.startswith("env")}
    if stack := manifest.get(STACK):
        actor.wrappers = WrapperStack.from_json(stack)
    return actor


def open_export(folder: Path) -> tuple[GraphSession, Specs]:
    """Returns a version folder's model and the contents of its spec file."""
    require_unchanged(folder)
    if not (folder / POLICY_SPECS_PBTXT).is_file():
        raise FileNotFoundError(
            f"'{folder}' is not a whole exported policy: no {POLICY_SPECS_PBTXT}."
        )
    return GraphSession(folder), read_policy_specs(folder)
