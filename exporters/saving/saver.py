"""Writing a policy as a SavedModel that serves TF Serving's clients and TF-Agents' alike."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from exporters.formats import SAVED_MODEL_FILE, staging, versions
from exporters.formats.manifest import metadata_record, write_manifest
from exporters.formats.specs import Nest, PolicySpec, spec_to_json
from exporters.formats.staging import FolderName
from exporters.formats.statistics import Reservoir, summarize, write_statistics
from exporters.formats.wrapper_stack import FOLDED
from exporters.runtime import info, internals, signatures
from exporters.runtime.interface import (
    DESCRIBE_SIGNATURE,
    GREEDY_SIGNATURE,
    SAMPLE_SIGNATURE,
    SEEDED_SIGNATURE,
)
from exporters.runtime.quiet import without_advice
from exporters.runtime.signatures import ExportablePolicy
from exporters.saving import compatibility, op_scan, samples, verification, warm_up
from exporters.saving.folding import Folded, wrappers_of
from exporters.saving.info_signatures import info_tracer
from exporters.serving import server_config
from exporters.tf_agents.legacy_functions import LegacyFunctions
from exporters.tf_agents.spec_file import write_specs
from exporters.tf_agents.spec_helpers import add_batch_dim
from exporters.tf_agents.time_steps import InputFnAndSpecType


def export_policy(
    policy: ExportablePolicy,
    base: FolderName,
    *,
    allow_changes: bool = False,
    wrappers_applied: bool = False,
    stage: bool = False,
    metadata: Mapping[str, Any] | None = None,
) -> str:
    """Writes `policy` as the next numbered version under `base`, and returns that folder.

    This is short for `PolicySaver(policy).export(base)`, which document the options. `metadata`
    is your own plain values, for the manifest and `list_versions`.
    """
    record = metadata_record(metadata)
    saver = PolicySaver(policy, wrappers_applied=wrappers_applied)
    return saver.export(base, record, allow_changes=allow_changes, stage=stage)


class PolicySaver:
    """Traces a policy once, and saves it with its present weights as often as it is asked to.

    Each save is loaded as TF Serving would load it, and compared with the live policy, before it
    comes into view.

    Args:
        policy: An agent's `policy`, or any object with a `spec` (a `PolicySpec`) and a method
            `serve(observation, state, action_mask, seed)` that returns `(action, state)`, and
            for `act_with_info` a dict of tensors too.
        batch_size: Fixes the first dimension of every input. None leaves it free.
        use_nest_path_signatures: Whether the keys of the `action` signature are paths, such as
            `0/observation/speed`, or the specs' own names, such as `speed`.
        seed: Makes the `sample` signature draw the same sequence each time that it is loaded.
        train_step: A variable to store. The default holds -1.
        input_fn_and_spec: A function from a batch of some input to `(time_step, state)`, and that
            input's nest of named `tf.TensorSpec`s. `action` and `distribution` then take it.
        metadata: More variables to store, by name.
        wrappers_applied: Says that the serving side applies those of the env's wrappers that an
            export cannot hold.
    """

    def __init__(
        self,
        policy: ExportablePolicy,
        batch_size: int | None = None,
        use_nest_path_signatures: bool = True,
        seed: int | None = None,
        train_step: tf.Variable | None = None,
        input_fn_and_spec: InputFnAndSpecType | None = None,
        metadata: Mapping[str, tf.Variable] | None = None,
        *,
        wrappers_applied: bool = False,
    ) -> None:
        _check_arguments(policy, batch_size, seed)
        if not wrappers_applied and (obstacle := wrappers_of(policy).obstacle()):
            raise ValueError(f"Nothing was exported. {obstacle}")
        self._given, self._live, self._batch_size = policy, Folded(policy), batch_size
        self._takes_time_steps = input_fn_and_spec is None
        if train_step is None:
            train_step = tf.Variable(np.int64(-1), trainable=False)
        self._train_step = _variable("train_step", train_step, ValueError)
        # The first export format had its weights in any order, and its `train_step` in the given
        # dtype. TensorFlow checks all dtypes before it restores anything, so with another dtype
        # here no checkpoint of either format can scramble a policy of the other.
        dtype = tf.float32 if self._train_step.dtype == tf.float64 else tf.float64
        self._step_copy = tf.Variable(tf.cast(self._train_step, dtype), trainable=False)
        self._metadata = _metadata_variables(metadata)

        spec = self._live.spec
        # Traced once, so that every greedy function runs the one graph that is examined.
        self._greedy = signatures.concrete(
            signatures.judging(self._live, None, batch_size),
            *signatures.tensor_specs(spec, batch_size),
        )
        drawing = signatures.drawing(self._live, batch_size)
        for function in (self._greedy, drawing):
            op_scan.require_servable(function)

        def draw(*inputs: tf.Tensor) -> signatures.Verdict:
            return drawing(_draw(seed), *inputs)

        folded = {key: x for key, x in wrappers_of(policy).record().items() if key == FOLDED}
        self._signatures = {
            GREEDY_SIGNATURE: signatures.trace(spec, self._greedy, batch_size),
            SAMPLE_SIGNATURE: signatures.trace(spec, draw, batch_size),
            SEEDED_SIGNATURE: signatures.trace_seeded(spec, drawing, batch_size),
            DESCRIBE_SIGNATURE: signatures.trace_description(spec_to_json(spec) | folded),
        }
        self._legacy = LegacyFunctions(
            self._live, self._greedy, batch_size, use_nest_path_signatures, input_fn_and_spec
        )
        self._legacy.add_reader("get_train_step", self._train_step)
        self._legacy.add_reader("get_metadata", self._metadata)
        self._trace_info = info_tracer(self._live, self._greedy, drawing, draw, batch_size)
        # With all of the info, so that the critics are tracked whatever is known of it now.
        self._signatures |= self._legacy.signatures | self._trace_info(frozenset())

        # TF-Agents finds variables under `policy`, and a graph session finds them at the root.
        self._root = tf.Module()
        self._root.policy = tf.Module()
        # A graph session finds a variable only if the root tracks the tf.Variable itself. Tracking
        # the Keras model around it saves without complaint, and then fails in TF Serving.
        counters = set(map(id, [self._train_step, *self._metadata.values()]))
        logits = internals.concrete_functions(self._legacy.functions["distribution"])
        used = _in_order_of_use([self._greedy, *self._signatures.values(), *logits])
        self._weights = [variable for variable in used if id(variable) not in counters]
        self._root.model_variables = list(self._weights)
        # TF-Agents matches them by this name, and so restores none from a policy of another layout.
        self._track(f"weights_{_layout_name(self._weights)}", list(self._weights))
        self._track("train_step", self._step_copy)
        self._track("exact_train_step", self._train_step)
        self._track("metadata", dict(self._metadata))
        self._track("_all_assets", _resources(policy))
        for name, function in self._legacy.functions.items():
            setattr(self._root, name, function)

    @property
    def policy(self) -> tf.Module:
        """The object that is saved."""
        return self._root

    @property
    def signatures(self) -> dict[str, Any]:
        """Its signatures, by name."""
        return self._signatures | self._trace_info(info.unknown(self._live))

    @property
    def action_input_spec(self) -> Nest:
        """The arguments of `action`, without their batch dimension, named as its signature's."""
        return self._legacy.input_spec

    @property
    def policy_step_spec(self) -> Nest:
        """The result of `action`, likewise."""
        return self._legacy.step_spec

    @property
    def policy_state_spec(self) -> Nest:
        """The result of `get_initial_state`, likewise."""
        return self._legacy.state_spec

    def get_train_step(self) -> Any:
        """Returns the present value of `train_step`."""
        return self._train_step.numpy()

    def get_metadata(self) -> dict[str, Any]:
        """Returns the present values of `metadata`."""
        return {name: variable.numpy() for name, variable in self._metadata.items()}

    def register_function(
        self, name: str, fn: Any, input_spec: Nest, outer_dims: Sequence[int | None] = (None,)
    ) -> None:
        """Saves a function of one argument, a nest like `input_spec`, as the attribute `name`."""
        self._require_free(name)
        traced = tf.function(fn)
        spec = tf.nest.map_structure(lambda leaf: add_batch_dim(leaf, outer_dims), input_spec)
        traced.get_concrete_function(spec)
        self.register_concrete_function(name, traced)

    def register_concrete_function(self, name: str, fn: Any, assets: Any = None) -> None:
        """Saves a traced `tf.function` as the attribute `name`, with the `assets` that it reads."""
        self._require_free(name)
        traces = [fn] if hasattr(fn, "graph") else internals.concrete_functions(fn)
        setattr(self._root, name, fn)
        for index, trace in enumerate(traces):
            self._track(f"{name}__variables_{index}", list(trace.variables))
        if assets is not None:
            self._track(f"{name}__assets", assets)

    def save(self, export_dir: FolderName, options: Any = None) -> None:
        """Writes the policy into this very folder. `options` are `tf.saved_model.SaveOptions`."""
        staging.place(versions.own_folder(export_dir), self.writer(options, {}))

    def export(
        self,
        base: FolderName,
        record: Mapping[str, Any] | None = None,
        *,
        allow_changes: bool = False,
        stage: bool = False,
    ) -> str:
        """Writes the policy as the next numbered version under `base`, and returns that folder.

        The version appears whole or not at all, so a server may poll `base` meanwhile.

        Args:
            base: A local folder. It is made if need be.
            record: Plain values to note in the version's `assets/export.json`.
            allow_changes: Whether it may take or give other things than the live version does.
            stage: Whether it is to wait in `base/staged` until it is promoted.
        """
        folder = staging.local_folder(base)

        def admit(staged: Path) -> None:
            if not allow_changes:
                compatibility.require_same(folder, staged)

        version = versions.publish(folder, self.writer(None, record or {}), admit, stage)
        server_config.write_missing(folder)
        return str(version)

    def save_checkpoint(self, export_dir: FolderName, options: Any = None) -> None:
        """Writes only `variables/`. `options` are `tf.train.CheckpointOptions`."""
        self._take_up_weights()
        if ((target := staging.local_folder(export_dir)) / SAVED_MODEL_FILE).exists():
            raise FileExistsError(
                f"'{export_dir}' holds a whole policy, which a checkpoint would spoil. Name "
                "another folder, or use `save`."
            )
        staging.place(target, lambda folder: self._write_variables(folder, options))

    def writer(
        self, options: Any, record: Mapping[str, Any], snapshot: Path | None = None
    ) -> staging.Write:
        """Checks the policy, and returns a function that writes it to a folder and verifies that.

        With a `snapshot` folder to hold the weights of this moment, training may go on meanwhile.
        """
        self._take_up_weights()
        spec, seen, size = self._live.spec, self._live.seen, self._batch_size
        inputs, synthetic = verification.choose_inputs(spec, seen, self._greedy, size)
        reference, ranges = verification.make_reference(self._live, inputs, size), seen.ranges()
        record = {
            **record,
            **wrappers_of(self._given).record(),
            **compatibility.values_record(spec),
        }
        served = self.signatures
        columns = getattr(self._given, "reservoir", Reservoir()).columns
        statistics = summarize(spec.observation, columns)
        if snapshot:
            self._write_variables(snapshot, None)

        def write(folder: Path) -> None:
            with without_advice():
                tf.saved_model.save(self._root, str(folder), served, options)
            if snapshot:
                # The fingerprint, which is optional, is that of the weights that are replaced.
                (folder / "fingerprint.pb").unlink()
                for file in (snapshot / "variables").iterdir():
                    tf.io.gfile.copy(file, folder / "variables" / file.name, overwrite=True)
            write_specs(spec, folder)
            samples.write_ranges(folder, ranges)
            write_statistics(folder, statistics)
            warm_up.write(folder, synthetic, size, served)
            write_manifest(folder, record)
            verification.verify(folder, spec, reference, self._takes_time_steps)

        return write

    def _take_up_weights(self) -> None:
        self._live.refresh()
        self._live.require_resolution()
        _require_finite([x for x in self._weights if x is not self._live.unit_and_offset])
        self._step_copy.assign(tf.cast(self._train_step, self._step_copy.dtype))

    def _write_variables(self, folder: Path, options: Any) -> None:
        tf.train.Checkpoint(self._root).write(str(folder / "variables" / "variables"), options)

    def _track(self, name: str, value: Any) -> None:
        setattr(self._root, name, value)
        setattr(self._root.policy, name, getattr(self._root, name))

    def _require_free(self, name: str) -> None:
        # LiteRT's converter would take `serve` for the only signature.
        if hasattr(self._root, name) or name in ("serve", "signatures"):
            raise ValueError(f"The saved policy already has an attribute {name!r}. Choose another.")


def _check_arguments(policy: Any, batch_size: Any, seed: Any) -> None:
    if not (isinstance(getattr(policy, "spec", None), PolicySpec) and hasattr(policy, "serve")):
        raise TypeError(
            "`policy` must be an agent's `policy`, or have a `spec` (a PolicySpec) and a `serve` "
            f"method. Received: {type(policy).__name__}"
        )
    if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
        raise ValueError(f"`batch_size` must be None, or an int from 1. Received: {batch_size!r}")
    if seed is not None and not (isinstance(seed, int | np.integer) and abs(int(seed)) < 2**63):
        raise ValueError(f"`seed` must be None, or an int of 64 bits. Received: {seed!r}")


def _variable(name: str, value: Any, error: type[Exception]) -> tf.Variable:
    variable = value if isinstance(value, tf.Variable) else getattr(value, "value", None)
    if not isinstance(variable, tf.Variable):
        raise error(f"`{name}` must be a TensorFlow or Keras variable. Received: {value!r}")
    return variable


def _metadata_variables(metadata: Any) -> dict[str, tf.Variable]:
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, Mapping) or not all(isinstance(key, str) for key in metadata):
        raise TypeError(f"`metadata` must be a dict with string keys. Received: {metadata!r}")
    return {key: _variable(f"metadata[{key!r}]", metadata[key], TypeError) for key in metadata}


def _draw(seed: int | None) -> tf.Tensor:
    # The raw op ignores any global seed, which would make every server replay the same draws.
    seeds = {} if seed is None else {"seed": int(seed), "seed2": 1}
    return tf.raw_ops.RandomUniformInt(shape=[2], minval=0, maxval=2**31 - 1, **seeds)


def _in_order_of_use(functions: Sequence[Any]) -> list[tf.Variable]:
    """A function's `variables` come in the order of their addresses, which no two runs share."""
    used: dict[int, tf.Variable] = {}
    for function in functions:
        places = {id(handle): place for place, handle in enumerate(function.captured_inputs)}
        for variable in sorted(function.variables, key=lambda v: _place_of(v, places)):
            used.setdefault(id(variable), variable)
    return list(used.values())


def _place_of(variable: tf.Variable, places: Mapping[int, int]) -> int:
    copies = getattr(variable, "values", [variable])  # A mirrored variable has one a device.
    return min(places.get(id(copy.handle), len(places)) for copy in copies)


def _layout_name(variables: Sequence[tf.Variable]) -> str:
    layout = ";".join(f"{variable.dtype.name}{variable.shape}" for variable in variables)
    return hashlib.sha256(layout.encode()).hexdigest()[:8]


def _resources(policy: Any) -> dict[str, Any]:
    """Finds the lookup tables that the policy holds."""
    parts = tf.train.TrackableView(policy).descendants() if internals.is_trackable(policy) else []
    parts = parts or getattr(policy, "__dict__", {}).values()
    tables = [p for p in parts if isinstance(p, tf.saved_model.experimental.TrackableResource)]
    return {f"resource_{index}": table for index, table in enumerate(tables)}


def _require_finite(variables: list[tf.Variable]) -> None:
    for variable in variables:
        # An infinite constant may be a bound, but an infinite learned weight is a fault.
        is_bad = (lambda x: ~np.isfinite(x)) if variable.trainable else np.isnan
        if variable.dtype.is_floating and is_bad(variable.numpy()).any():
            raise ValueError(
                f"The weight '{variable.name}' is not finite, so nothing was exported. "
                "Training has diverged: go back to a checkpoint, or lower the learning rate."
            )
