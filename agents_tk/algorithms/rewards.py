"""The bonus for exploring, which is learnt from but never logged as the return."""

import tensorflow as tf

from agents_tk.core.tensors import flatten_rows, merge_axes
from agents_tk.core.types import Tensor, Transition
from agents_tk.networks.intrinsic import IntrinsicReward
from agents_tk.policies.base import Policy

# A continuous action counts by which of this many equal parts of its range it is in.
ACTION_PARTS = 4


def intrinsic_bonus(
    counter: IntrinsicReward, policy: Policy, data: Transition, weights: Tensor
) -> Tensor:
    """Records a rollout's `[T * B]` rows, and returns their bonuses."""
    before, after = (
        counter.code(observation, policy.normalizer(observation))
        for observation in merge_axes((data.step.observation, data.next_step.observation))
    )
    parts = [
        tf.clip_by_value((x + 1) / 2 * ACTION_PARTS, 0, ACTION_PARTS - 1)
        if x.dtype.is_floating
        else x
        for x in tf.nest.flatten(merge_axes(data.action))
    ]
    action = tf.concat([flatten_rows(tf.cast(x, tf.int32)) for x in parts], 1)
    return counter.record(before, action, after, weights)
