"""The names and shapes by which an export is called, here or on a server. Free of TensorFlow."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from exporters.formats import arrays
from exporters.formats.specs import ArraySpec, PolicySpec, named_leaves

GREEDY_SIGNATURE = "serving_default"
SAMPLE_SIGNATURE = "sample"
SEEDED_SIGNATURE = "sample_with_seed"
DESCRIBE_SIGNATURE = "describe"
ACTION_SIGNATURE = "action"  # TF-Agents'.
SEED_INPUT = "seed"
GREEDY_WITH_INFO, SAMPLE_WITH_INFO = "greedy_with_info", "sample_with_info"
LOG_PROBABILITY, PROBABILITIES = "log_probability", "probabilities"
Q_VALUES, ADVANTAGES, VALUE = "q_values", "advantages", "value"
HOW_TO_GIVE_INFO = (
    "A policy written by hand must return its `info` as a third value of `serve`, and a subclass "
    "that chooses actions in its own way must override `explain`."
)
NAN_NETWORK = "The network gives NaN or infinity"
NO_ACTION = (
    f"{NAN_NETWORK} for this input, so the policy has no action. Its weights may have diverged, "
    "or a layer may be undefined there, as a log or a root can be."
)


Arrays = Mapping[str, np.ndarray]


class TensorLayout(NamedTuple):
    """An input or an output. A free size is None, and strings are objects."""

    shape: tuple[int | None, ...]
    dtype: np.dtype


class Layout(NamedTuple):
    """What a signature takes and gives, by name."""

    inputs: Mapping[str, TensorLayout]
    outputs: Mapping[str, TensorLayout]


class Model(Protocol):
    """One version's signatures, here or on a server."""

    @property
    def layouts(self) -> Mapping[str, Layout]:
        """Those of its signatures, by name."""

    def call(self, signature: str, inputs: Arrays) -> Arrays:
        """Runs a signature on arrays of its dtypes."""


def input_specs(spec: PolicySpec) -> list[tuple[str, ArraySpec]]:
    """Names a signature's inputs by their paths."""
    paths, leaves = zip(
        *named_leaves(spec.observation, "observation"),
        *named_leaves(spec.state, "state"),
        *named_leaves(spec.action_mask, "action_mask"),
        strict=True,
    )
    return list(zip(savable_names(paths), leaves, strict=True))


def accepted_specs(spec: PolicySpec) -> list[tuple[str, ArraySpec]]:
    """As `input_specs`, with the bounds that values are held to."""
    count = len(named_leaves(spec.observation, "observation"))
    return [
        (name, arrays.as_observed(leaf) if index < count else leaf)
        for index, (name, leaf) in enumerate(input_specs(spec))
    ]


def output_specs(spec: PolicySpec) -> list[tuple[str, ArraySpec]]:
    """Names a signature's outputs."""
    return named_leaves(spec.action, "action") + named_leaves(spec.state, "state")


def savable_names(paths: Sequence[str]) -> list[str]:
    """Changes the names of inputs only where TensorFlow cannot save them."""
    names: dict[str, str] = {}
    for path in paths:
        name = re.sub(r"[^A-Za-z0-9_./-]|/$", "_", path)
        # Names must differ in more than case and punctuation.
        while (keyword := re.sub(r"\W", "_", name.lower())) in names:
            name += "_"
        names[keyword] = name
    return list(names.values())
