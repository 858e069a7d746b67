"""The signatures that also say how likely an action was, and what the policy expects of it.

They call the traced policy, and work from what it has computed on its way to the action. So they
cannot act otherwise than the plain signatures, which pay nothing for them.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from exporters.formats.specs import PolicySpec
from exporters.runtime import signatures
from exporters.runtime.interface import (
    ADVANTAGES,
    HOW_TO_GIVE_INFO,
    LOG_PROBABILITY,
    Q_VALUES,
    VALUE,
)
from exporters.runtime.signatures import Verdict

Info = dict[str, tf.Tensor]


def explain(policy: Any, workings: dict[str, Any]) -> Info:
    """Returns the info of a batch, with its values in the env's units."""
    info = dict(policy.explain(workings) if hasattr(policy, "explain") else workings)
    names = sorted(info.keys() & {Q_VALUES, ADVANTAGES, VALUE})
    if names and hasattr(policy, "value_scale"):
        unit, offset = value_scale(policy)
        for name in names:
            info[name] = tf.cast(info[name], tf.float32) * unit
            info[name] += 0.0 if name == ADVANTAGES else offset
    return info


def value_scale(policy: Any) -> tuple[Any, Any]:
    """Returns the unit and the offset of a policy's values, with NaN for one that is not known."""
    if not getattr(policy, "has_value_unit", True):
        return math.nan, math.nan
    return policy.value_scale() if hasattr(policy, "value_scale") else (1.0, 0.0)


def unknown(policy: Any) -> frozenset[str]:
    """Names what cannot now be brought to the env's units. It is NaN, and is not given out."""
    unit, offset = value_scale(policy)
    if math.isnan(unit):
        return frozenset({Q_VALUES, ADVANTAGES, VALUE})
    return frozenset({Q_VALUES, VALUE} if math.isnan(offset) else ())


def without(info: Mapping[str, Any], names: frozenset[str]) -> dict[str, Any]:
    """Returns the rest of the info."""
    return {name: x for name, x in info.items() if name not in names}


def informing(
    spec: PolicySpec,
    judge: Callable[..., Verdict],
    find_info: Callable[[dict[str, Any]], Info],
    greedy: bool,
    batch_size: int | None = None,
) -> Callable[..., Info]:
    """Returns the body of a signature, which has the outputs of `judge` and then the info."""

    def act(*tensors: tf.Tensor) -> Info:
        verdict = judge(*tensors)
        if not has_info(verdict):
            raise ValueError(f"This policy gives no info. {HOW_TO_GIVE_INFO}")
        outputs = signatures.refuse_bad_rows(spec, verdict)
        # After the refusals, or a bad row might fail here with a message that explains nothing.
        with tf.control_dependencies(list(outputs.values())):
            info = dict(find_info(verdict.workings))
        if greedy:
            info[LOG_PROBABILITY] = tf.zeros(tf.shape(tensors[0])[:1])
        _require_fit(info, outputs)
        return outputs | {
            name: tf.ensure_shape(x, (batch_size, *x.shape[1:])) for name, x in info.items()
        }

    return act


def has_info(verdict: Verdict) -> bool:
    """Whether the policy that gave this has anything to explain it by."""
    return isinstance(verdict.workings, dict)


def _require_fit(info: Info, outputs: Info) -> None:
    found: Any = info.get(LOG_PROBABILITY)
    if not (tf.is_tensor(found) and found.shape.rank == 1 and found.dtype.is_floating):
        raise ValueError(
            f'The `info` of a draw must have "{LOG_PROBABILITY}", with one float for each row. '
            f"Received: {found}"
        )
    for name, tensor in info.items():
        if name in outputs or not (tf.is_tensor(tensor) and tensor.shape.rank):
            raise ValueError(
                "Each entry of `info` must be a tensor that leads with the batch, under a name "
                f"other than {list(outputs)}. Received: {name!r}, which is {tensor}"
            )
