"""Which of a model's signatures describes it, and which acts. Free of TensorFlow."""

import json
import warnings

import numpy as np

from exporters.formats.specs import PolicySpec, nests_from_json
from exporters.formats.wrapper_stack import FOLDED
from exporters.runtime.acting import Run, in_batches
from exporters.runtime.interface import (
    ACTION_SIGNATURE,
    DESCRIBE_SIGNATURE,
    GREEDY_SIGNATURE,
    GREEDY_WITH_INFO,
    SAMPLE_SIGNATURE,
    SAMPLE_WITH_INFO,
    SEED_INPUT,
    SEEDED_SIGNATURE,
    Arrays,
    Model,
)
from exporters.tf_agents.legacy_acting import Specs, legacy_run, legacy_spec, specs_from_signature


def is_own(model: Model) -> bool:
    """Whether this package has saved it, and not TF-Agents."""
    return DESCRIBE_SIGNATURE in model.layouts


def describe(model: Model, specs: Specs | None = None) -> tuple[PolicySpec, list[str]]:
    """Returns the spec, and the wrappers that are folded in. `specs` are the spec file's."""
    if is_own(model):
        text = model.call(DESCRIBE_SIGNATURE, {"rows": np.zeros(1, np.int32)})["spec"][0]
        folded = (parts := json.loads(text)).pop(FOLDED, [])
        return PolicySpec(**nests_from_json(parts)), folded
    if ACTION_SIGNATURE in model.layouts:
        return legacy_spec(specs or specs_from_signature(model)), []
    raise ValueError(
        f"This model is not an exported policy: its signatures are {list(model.layouts)}."
    )


def batch_size_of(model: Model) -> int | None:
    """Returns the `batch_size` that a policy was saved with."""
    layout = model.layouts[GREEDY_SIGNATURE if is_own(model) else ACTION_SIGNATURE]
    return next(iter(layout.inputs.values())).shape[0]


def runs_of(model: Model, spec: PolicySpec, specs: Specs | None = None) -> tuple[Run, Run | None]:
    """Returns the function behind `act`, and any behind `act_with_info`."""

    def run_own(inputs: Arrays, greedy: bool) -> Arrays:
        if SEED_INPUT in inputs:
            if SEEDED_SIGNATURE in model.layouts:
                return model.call(SEEDED_SIGNATURE, inputs)
            warnings.warn(
                "This export is from a release whose draws take no seed, so they will differ "
                "from run to run. Export the policy again.",
                stacklevel=2,
            )
            inputs = {name: x for name, x in inputs.items() if name != SEED_INPUT}
        return model.call(GREEDY_SIGNATURE if greedy else SAMPLE_SIGNATURE, inputs)

    def run_with_info(inputs: Arrays, greedy: bool) -> Arrays:
        return model.call(GREEDY_WITH_INFO if greedy else SAMPLE_WITH_INFO, inputs)

    def batched(run: Run) -> Run:
        def run_in_batches(inputs: Arrays, greedy: bool) -> Arrays:
            return in_batches(lambda batch: run(batch, greedy), size)(inputs)

        return run_in_batches if size else run

    size = batch_size_of(model)
    run = (
        run_own if is_own(model) else legacy_run(model, spec, specs or specs_from_signature(model))
    )
    return batched(run), batched(run_with_info) if SAMPLE_WITH_INFO in model.layouts else None
