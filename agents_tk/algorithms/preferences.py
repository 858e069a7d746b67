"""What any kind of policy prefers, in terms that all share. Imitation compares policies so."""

import math

import numpy as np
import tensorflow as tf

from agents_tk.core.types import Nest, Tensor
from agents_tk.maths.distributions import MASKED_LOGIT, Joint
from agents_tk.policies.base import Policy
from agents_tk.policies.bounded import DeterministicPolicy, SquashedGaussianPolicy
from agents_tk.policies.choices import ValuePolicy
from agents_tk_client.drawing import LOG_STD_RANGE

# With no floor, a teacher that never varies would be infinitely likely, and gradients explode.
LEAST_LOG_STD = -3.0


def action_parameters(
    policy: Policy, features: Nest, action_mask: Nest, action: Nest
) -> tuple[Tensor, Tensor | None]:
    """Returns the `outputs` and the `log_std` of `ActionLayout.distribution`.

    `action` is laid out likewise, for heads that see earlier choices.
    """
    if isinstance(policy, ValuePolicy):
        return _logits_of_values(policy, features, action_mask), None
    if isinstance(policy, SquashedGaussianPolicy):
        # The deviation is that before the tanh, which narrows it only near the bounds.
        mean, log_std = policy.outputs(features, False)
        return tf.tanh(mean), tf.clip_by_value(log_std, *LOG_STD_RANGE)
    if isinstance(policy, DeterministicPolicy):
        log_std = tf.math.log(tf.maximum(policy.noise_std, math.exp(LOG_STD_RANGE[0])))
        return policy.action(features, None), tf.fill([policy.size], log_std)
    return policy.action_parameters(features, action_mask, action)


def distribution_of(policy: Policy, features: Nest, action_mask: Nest, action: Nest) -> Joint:
    """Returns what the policy would do. `action` is the one that it is shown."""
    outputs, log_std = action_parameters(policy, features, action_mask, action)
    log_std = None if log_std is None else tf.maximum(log_std, LEAST_LOG_STD)
    return policy.action_layout.distribution(outputs, log_std, action_mask)


def _logits_of_values(policy: ValuePolicy, features: Nest, action_mask: Nest) -> Tensor:
    """A choice's logit is the value of the best legal combination that has it."""
    values = policy.q_values(features)
    if tf.is_tensor(action_mask):
        values = tf.where(policy.legal(action_mask), values, MASKED_LOGIT)
    if policy.choices.shape[1] == 1:
        return values
    columns = np.arange(policy.action_layout.size)[:, None, None]
    has_choice = (policy.mask_columns == columns).any(axis=2)
    return tf.reduce_max(tf.where(has_choice, values[:, None], MASKED_LOGIT), axis=2)
