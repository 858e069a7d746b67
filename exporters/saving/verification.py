"""Verifying a saved policy against the live one's outputs, before it is served."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from exporters.formats.specs import PolicySpec
from exporters.runtime import info, signatures
from exporters.runtime.acting import in_batches
from exporters.runtime.graph_session import GraphSession
from exporters.runtime.interface import (
    ACTION_SIGNATURE,
    GREEDY_SIGNATURE,
    GREEDY_WITH_INFO,
    LOG_PROBABILITY,
    NAN_NETWORK,
    SAMPLE_SIGNATURE,
    SAMPLE_WITH_INFO,
    Arrays,
)
from exporters.saving import samples, warm_up
from exporters.saving.op_scan import require_servable_ops
from exporters.saving.samples import ObservationSample
from exporters.tf_agents.legacy_acting import legacy_run
from exporters.tf_agents.spec_file import read_policy_specs

TOLERANCE = 1e-4
# The order of a sum shows in the second digit of a 16-bit float.
HALF_TOLERANCE = 0.05
# The share of discrete outputs that rounding may tip the other way.
_TIES = 1 / 32
_REPEATS, _ROWS_ALONE = 4, 16
_SOUND, _SCORES = "is_sound", "scores"


class Reference(NamedTuple):
    """Inputs of the greedy signature, and the outputs to expect."""

    inputs: Arrays
    outputs: Arrays
    info: Arrays | None = None  # That of the greedy action, if the policy gives any.


def choose_inputs(
    spec: PolicySpec, seen: ObservationSample, greedy: Any, batch_size: int | None
) -> tuple[Arrays, Arrays]:
    """Tries a traced greedy policy, and raises if it is unfit to be served.

    Returns all the inputs to verify it on, and those of them that are synthetic.
    """
    run = in_batches(lambda rows: _run(greedy, rows), batch_size)
    synthetic = samples.make_inputs(spec, seen.ranges())
    real = seen.as_inputs(spec)
    inputs: Arrays = {name: np.concatenate([x, real[name]]) for name, x in synthetic.items()}
    is_sound = run(inputs)[_SOUND]
    # Some synthetic rows may be NaN with good reason, since no real env would show them.
    if not (is_sound.any() and is_sound[samples.ROWS :].all()):
        where = "observations from training" if is_sound.any() else "every input that was tried"
        raise ValueError(
            f"{NAN_NETWORK} for {where}, so nothing was exported. Its weights may have "
            "diverged, or a layer may be undefined there, as a log or a root can be."
        )
    inputs = _take(inputs, is_sound)
    _require_steady(run, inputs, _tolerance(greedy.graph.as_graph_def()))
    return inputs, _take(synthetic, is_sound[: samples.ROWS])


def make_reference(
    policy: signatures.ExportablePolicy, inputs: Arrays, batch_size: int | None
) -> Reference:
    """Runs the policy itself, and not a trace of it, which may have frozen a Python value."""
    if batch_size:  # One batch, since eager calls are slow. Training's rows are the last.
        count = len(next(iter(inputs.values())))
        inputs = _take(inputs, -1 - np.arange(batch_size) % count)
    with tf.device("CPU:0"):
        outputs, _, workings = signatures.serve(policy, list(map(tf.constant, inputs.values())))
        found = info.explain(policy, workings) if isinstance(workings, dict) else None
    reference = Reference(inputs, {name: tensor.numpy() for name, tensor in outputs.items()})
    if found is None:
        return reference
    found[LOG_PROBABILITY] = np.zeros(len(next(iter(inputs.values()))), np.float32)
    found = info.without(found, info.unknown(policy))
    return reference._replace(info={name: np.asarray(x) for name, x in found.items()})


def verify(folder: Path, spec: PolicySpec, reference: Reference, takes_time_steps: bool) -> None:
    """Raises unless TF Serving could load and warm up the folder, and would match the reference."""
    model = GraphSession(folder, strict=True)
    require_servable_ops(model.graph)
    try:
        warm_up.replay(folder, model)
        results = {GREEDY_SIGNATURE: model.call(GREEDY_SIGNATURE, reference.inputs)}
        drawn = model.call(SAMPLE_SIGNATURE, reference.inputs)
        if reference.info:
            results[GREEDY_WITH_INFO] = model.call(GREEDY_WITH_INFO, reference.inputs)
            drawn = {**model.call(SAMPLE_WITH_INFO, reference.inputs), **drawn}
        if takes_time_steps:
            run = legacy_run(model, spec, read_policy_specs(folder))
            results[ACTION_SIGNATURE] = run(reference.inputs, True)
    except tf.errors.OpError as error:
        raise ValueError(
            f"The saved policy fails in a graph session, so nothing was exported: {error.message}"
        ) from error
    tolerance = _tolerance(model.graph)
    for name, outputs in results.items():
        require_match(reference, outputs, f"The signature `{name}`", tolerance)
    if reference.info:
        _require_same_info(reference.info, results[GREEDY_WITH_INFO], tolerance)
    for name, rows in (*reference.outputs.items(), *drawn.items()):
        if (
            rows.dtype.kind == "f"
            and not np.isfinite(rows.reshape(len(rows), -1)).all(axis=1).any()
        ):
            raise ValueError(f"The policy's `{name}` is never finite, so nothing was exported.")


def require_match(
    reference: Reference,
    outputs: Arrays,
    candidate: str,
    tolerance: float = TOLERANCE,
    ties: float = _TIES,
) -> None:
    """Raises unless the outputs match the reference, but for a share of `ties` in discrete ones."""
    for name, expected in reference.outputs.items():
        found, is_float = outputs[name], expected.dtype.kind == "f"
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            problem = f"{found.dtype}{found.shape}, and not {expected.dtype}{expected.shape}"
        else:
            slack = floor = tolerance
            if name.startswith(_SCORES):  # A small score may be the difference of large ones.
                floor *= np.abs(expected).max(where=np.abs(expected) < 1e6, initial=1.0)
            agrees = (
                np.isclose(found, expected, slack, floor, True) if is_float else found == expected
            )
            wrong = np.flatnonzero(~agrees.reshape(len(found), -1).all(axis=1))
            excused = 0 if is_float or not ties else int(found.size * max(ties, 2 * tolerance))
            if np.count_nonzero(~agrees) <= excused:
                continue
            problem = f"{found[wrong[0]]} where the live policy gives {expected[wrong[0]]}"
        raise ValueError(
            f"{candidate} gives `{name}` as {problem}, so nothing was exported. Greedy acting must "
            "depend only on a row's inputs and on variables: not on chance, on other rows, or on a "
            "Python value that changes."
        )


def _require_same_info(expected: Arrays, outputs: Arrays, tolerance: float) -> None:
    """Most rows must agree. In a long search, rounding may tip a visit in many of the others."""
    for name, rows in expected.items():
        agrees = outputs[name] == rows
        if rows.dtype.kind == "f":
            # A small value may be the difference of large ones.
            floor = tolerance * np.abs(rows).max(where=np.isfinite(rows), initial=1.0)
            agrees = np.isclose(outputs[name], rows, tolerance, floor, equal_nan=True)
        wrong = np.flatnonzero(~agrees.reshape(len(rows), -1).all(axis=1))
        if len(wrong) > len(rows) / 2:
            raise ValueError(
                f"The signature `{GREEDY_WITH_INFO}` gives `{name}` as "
                f"{outputs[name][wrong[0]]} where the live policy gives {rows[wrong[0]]}, so "
                "nothing was exported. It must depend only on a row's inputs and on variables."
            )


def _require_steady(run: Callable[[Arrays], Arrays], inputs: Arrays, tolerance: float) -> None:
    """Scores show a small dependence on chance or company, which few actions would."""
    reference = Reference(inputs, run(inputs))
    for _ in range(_REPEATS):
        require_match(reference, run(inputs), "Asked again, the policy", tolerance, ties=0)
    # A server merges the rows of its clients, in any order and any company.
    order = np.random.default_rng(0).permutation(len(reference.outputs[_SOUND]))
    groups = [rows for rows in np.split(order, np.arange(_ROWS_ALONE) + 1) if rows.size]
    parts = [run(_take(inputs, rows)) for rows in groups]
    joined = {name: np.concatenate([part[name] for part in parts]) for name in reference.outputs}
    require_match(
        reference, _take(joined, order.argsort()), "With its batch cut up, the policy", tolerance
    )


def _run(greedy: Any, inputs: Arrays) -> Arrays:
    with tf.device("CPU:0"):
        verdict = greedy(*map(tf.constant, inputs.values()))
    scores = {f"{_SCORES}/{i}": tf.cast(x, tf.float32) for i, x in enumerate(verdict.scores)}
    rows = len(next(iter(inputs.values())))
    sound = {_SOUND: verdict.sound[0] if verdict.sound else np.ones(rows, bool)}
    return {name: np.asarray(x) for name, x in (verdict.outputs | scores | sound).items()}


def _take(arrays: Arrays, rows: np.ndarray) -> Arrays:
    return {name: x[rows] for name, x in arrays.items()}


def _tolerance(graph: tf.compat.v1.GraphDef) -> float:
    halves = tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    types = (attribute.type for nodes in bodies for x in nodes for attribute in x.attr.values())
    return HALF_TOLERANCE if any(kind in halves for kind in types) else TOLERANCE
