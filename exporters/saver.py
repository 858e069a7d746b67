"""Writing a policy as a SavedModel."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from exporters import signatures, versions
from exporters.manifest import write_manifest
from exporters.signatures import ExportablePolicy
from exporters.spec_file import write_specs


def export_policy(policy: ExportablePolicy, base: str | os.PathLike[str]) -> str:
    """Writes `policy` as the next numbered version under `base`, and returns that folder.

    The version appears whole or not at all, so a server may poll `base` meanwhile.

    Args:
        policy: An object with a `spec` (a `PolicySpec`) and a method
            `serve(observation, state, action_mask, seed)` that returns `(action, state)`.
        base: A local folder. It is made if need be.
    """
    if "://" in str(base):
        raise ValueError(f"Export to a local folder, then upload it. Received: '{base}'")
    functions = {
        signatures.GREEDY_SIGNATURE: signatures.trace(policy),
        signatures.SAMPLE_SIGNATURE: signatures.trace(policy, _fresh_seed),
    }
    root = tf.Module()
    # A graph session finds a variable only if the root tracks the tf.Variable itself. Tracking
    # the Keras model around it saves without complaint, and then fails in TF Serving.
    variables = {id(v): v for function in functions.values() for v in function.variables}
    root.model_variables = list(variables.values())
    root.lookup_tables = _lookup_tables(policy)
    _require_finite(root.model_variables)

    def write(folder: Path) -> None:
        with signatures.without_renaming_warnings():
            tf.saved_model.save(root, str(folder), signatures=functions)
        write_specs(policy.spec, folder)
        write_manifest(folder)

    return str(versions.publish(Path(base).expanduser(), write))


def _fresh_seed() -> tf.Tensor:
    # The raw op ignores any global seed, which would make every server replay the same draws.
    return tf.raw_ops.RandomUniformInt(shape=[2], minval=0, maxval=2**31 - 1)


def _lookup_tables(policy: Any) -> list[Any]:
    if not isinstance(policy, tf.__internal__.tracking.Trackable):
        return []
    parts = tf.train.TrackableView(policy).descendants()
    return [p for p in parts if isinstance(p, tf.saved_model.experimental.TrackableResource)]


def _require_finite(variables: list[tf.Variable]) -> None:
    for variable in variables:
        # An infinite constant may be a bound, but an infinite learned weight is a fault.
        is_bad = (lambda x: ~np.isfinite(x)) if variable.trainable else np.isnan
        if variable.dtype.is_floating and is_bad(variable.numpy()).any():
            raise ValueError(
                f"The weight '{variable.name}' is not finite, so nothing was exported. "
                "Training has diverged: go back to a checkpoint, or lower the learning rate."
            )
