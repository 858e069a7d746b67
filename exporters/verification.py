"""Holding a saved policy to the live one's answers, before anyone is served."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from exporters import signatures, warm_up
from exporters.graph_session import Arrays, GraphSession, shape_of
from exporters.legacy_acting import legacy_run
from exporters.legacy_functions import ACTION_SIGNATURE
from exporters.op_scan import require_servable_ops
from exporters.signatures import GREEDY_SIGNATURE, SAMPLE_SIGNATURE
from exporters.spec_file import read_policy_specs
from exporters.specs import ArraySpec, PolicySpec

ROWS = 32
TOLERANCE = 1e-4
# The order of a sum shows in the second digit of a 16-bit float.
HALF_TOLERANCE = 0.05


class Exam(NamedTuple):
    """Inputs of the greedy signature, and the outputs to expect."""

    questions: Arrays
    answers: Arrays


def make_questions(spec: PolicySpec, batch_size: int | None) -> Arrays:
    """Returns the same legal, varied inputs each time."""
    generator, rows = np.random.default_rng(0), batch_size or ROWS
    return {name: _draw(leaf, rows, generator) for name, leaf in signatures.input_specs(spec)}


def set_exam(policy: signatures.ExportablePolicy, batch_size: int | None) -> Exam:
    """Asks the policy itself, and not a trace of it, which may have frozen a Python value."""
    questions = make_questions(policy.spec, batch_size)
    with tf.device("CPU:0"):
        answers = signatures.serve(policy, list(map(tf.constant, questions.values())))
    return Exam(questions, {name: tensor.numpy() for name, tensor in answers.items()})


def verify(folder: Path, spec: PolicySpec, exam: Exam, takes_time_steps: bool) -> None:
    """Raises unless TF Serving could load and warm up the folder, and would give the answers."""
    model = GraphSession(folder, strict=True)
    require_servable_ops(model.graph)
    is_half = any(
        attribute.type in (tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum)
        for function in model.graph.library.function
        for node in function.node_def
        for attribute in node.attr.values()
    )
    try:
        warm_up.replay(folder, model)
        results = {GREEDY_SIGNATURE: model.call(GREEDY_SIGNATURE, exam.questions)}
        drawn = model.call(SAMPLE_SIGNATURE, exam.questions)
        if takes_time_steps:
            run = legacy_run(model, spec, read_policy_specs(folder))
            results[ACTION_SIGNATURE] = run(exam.questions, True)
    except tf.errors.OpError as error:
        raise ValueError(
            f"The saved policy fails in a graph session, so nothing was exported: {error.message}"
        ) from error
    tolerance = HALF_TOLERANCE if is_half else TOLERANCE
    for name, outputs in results.items():
        mark(exam, outputs, f"The signature `{name}`", tolerance)
    for name, rows in (*exam.answers.items(), *drawn.items()):
        # Some rows may be NaN with good reason, since no real env would show their observations.
        if not np.isfinite(rows.reshape(len(rows), -1)).all(axis=1).any():
            raise ValueError(f"The policy's `{name}` is never finite, so nothing was exported.")
    if shape_of(next(iter(model.signatures[GREEDY_SIGNATURE].inputs.values())))[0] is None:
        # A server merges the rows of its clients, in any order and any company.
        parts = [
            model.call(GREEDY_SIGNATURE, {name: x[rows] for name, x in exam.questions.items()})
            for rows in (slice(1), slice(1, None))
        ]
        joined = {name: np.concatenate([part[name] for part in parts]) for name in exam.answers}
        mark(exam, joined, "With its batch cut in two, the policy", tolerance)


def mark(exam: Exam, outputs: Arrays, candidate: str, tolerance: float = TOLERANCE) -> None:
    """Raises unless the outputs are the answers. Rounding may tip a few ties the other way."""
    for name, expected in exam.answers.items():
        found, is_float = outputs[name], expected.dtype.kind == "f"
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            problem = f"{found.dtype}{found.shape}, and not {expected.dtype}{expected.shape}"
        else:
            slack = tolerance * is_float
            agrees = np.isclose(found, expected, slack, slack, equal_nan=True)
            wrong = np.flatnonzero(~agrees.reshape(len(found), -1).all(axis=1))
            ties = 0 if is_float else int(found.size * max(1 / ROWS, 2 * tolerance))
            if np.count_nonzero(~agrees) <= ties:
                continue
            problem = f"{found[wrong[0]]} where the live policy gives {expected[wrong[0]]}"
        raise ValueError(
            f"{candidate} gives `{name}` as {problem}, so nothing was exported. Greedy acting must "
            "depend only on a row's inputs and on variables: not on chance, on other rows, or on a "
            "Python value that changes."
        )


def _draw(spec: ArraySpec, rows: int, generator: np.random.Generator) -> np.ndarray:
    shape = (rows, *spec.shape)
    if spec.dtype.kind == "b":
        flags = generator.random(shape) < 0.75
        flags[0] = True
        return flags
    low, high = spec.minimum.astype(float), spec.maximum.astype(float)
    # A very wide range is no guide to real values, so those lie near 0 or the nearest bound.
    is_narrow, center = high - low < 1e6, np.clip(0, low, high)
    low = np.where(is_narrow, low, np.maximum(low, center - 2))
    high = np.where(is_narrow, high, np.minimum(high, center + 2))
    values = generator.uniform(low, high, shape)
    return (values if spec.dtype.kind == "f" else values.round()).astype(spec.dtype)
