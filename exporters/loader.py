"""Loading an exported policy."""

import os
from pathlib import Path

import tensorflow as tf
from google.protobuf.message import DecodeError

from exporters.acting import Actor
from exporters.manifest import MANIFEST, check_manifest
from exporters.signatures import GREEDY_SIGNATURE, SAMPLE_SIGNATURE, without_renaming_warnings
from exporters.spec_file import POLICY_SPECS_PBTXT, read_specs
from exporters.versions import SAVED_MODEL_FILE, find_version


def load_policy(path: str | os.PathLike[str]) -> Actor:
    """Loads an exported policy, whose `act` is the same call as the agent's.

    Args:
        path: A version folder, or a base folder, from which the newest version is taken.
    """
    folder = find_version(Path(path).expanduser())
    for required in (SAVED_MODEL_FILE, POLICY_SPECS_PBTXT, MANIFEST):
        if not (folder / required).is_file():
            raise FileNotFoundError(f"'{folder}' is not a whole exported policy: no {required}.")
    check_manifest(folder)
    try:
        with without_renaming_warnings():
            model = tf.saved_model.load(str(folder))
    except (
        tf.errors.OpError,
        DecodeError,
        OSError,
        RuntimeError,
        LookupError,
        ValueError,
    ) as error:
        raise ValueError(f"'{folder}' is damaged ({error}). Export the policy again.") from error
    inputs = tf.nest.flatten(model.signatures[GREEDY_SIGNATURE].structured_input_signature)
    spec = read_specs(folder, masked=any(tensor.name == "action_mask" for tensor in inputs))
    # The closure keeps `model` alive, and with it the variables that its signatures read.
    return Actor(
        spec, lambda greedy: model.signatures[GREEDY_SIGNATURE if greedy else SAMPLE_SIGNATURE]
    )
