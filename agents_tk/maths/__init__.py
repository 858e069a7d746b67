"""Returns, losses and distributions, as plain functions of tensors."""

from agents_tk.core.randomness import derive
from agents_tk.core.tensors import merge_axes, split_axes, weighted_mean
from agents_tk.maths.distributions import MASKED_LOGIT, Distribution, squashed_normal
from agents_tk.maths.losses import (
    approximate_kl,
    clipped_surrogate,
    explained_variance,
    log_ratio,
    of_action,
    quantile_huber,
    standardize,
    value_error,
)
from agents_tk.maths.returns import (
    generalized_advantages,
    lambda_returns,
    one_step_errors,
    upgoing_advantages,
    v_trace,
)

__all__ = [
    "MASKED_LOGIT",
    "Distribution",
    "approximate_kl",
    "clipped_surrogate",
    "derive",
    "explained_variance",
    "generalized_advantages",
    "lambda_returns",
    "log_ratio",
    "merge_axes",
    "of_action",
    "one_step_errors",
    "quantile_huber",
    "split_axes",
    "squashed_normal",
    "standardize",
    "upgoing_advantages",
    "v_trace",
    "value_error",
    "weighted_mean",
]
