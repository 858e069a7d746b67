"""Keeping what a policy has learnt from others while its critic is still untrained.

The first advantages and action values are noise, and would undo a clone. So the loss gains the KL
from the clone, with a weight that fades as the critic learns (Schmitt et al. 2018).
"""

import keras
import numpy as np
import tensorflow as tf

from agents_tk.algorithms.preferences import distribution_of
from agents_tk.core.tensors import merge_axes, weighted_mean
from agents_tk.core.types import Nest, Tensor, TimeStep
from agents_tk.maths.distributions import Joint
from agents_tk.policies.exportable import Anchor, ExportablePolicy

FIRST_WEIGHT, LAST_WEIGHT = 30.0, 0.1
# The clone's statistics weigh as much as this many times `anchor_steps` would.
_SPANS = 10


def advance(policy: ExportablePolicy, env_steps: int, span: int) -> bool:
    """Takes the clone's weights as RL begins, and lets go of them once the pull has faded.

    Returns whether RL begins now.
    """
    if not (span and (anchor := policy.anchor)):
        return False
    if anchor.start is None:
        policy.anchor = Anchor(env_steps, list(map(np.array, policy.get_weights())))
        # The first rollouts would otherwise shift every input under the clone's feet.
        policy.normalizer.count.assign(max(float(policy.normalizer.count), _SPANS * span))
    elif env_steps >= anchor.start + span:
        policy.anchor = Anchor(anchor.start)
    return anchor.start is None


def pull(
    policy: ExportablePolicy,
    progress: Tensor,
    steps: TimeStep,
    state: Nest,
    actions: Nest,
    weights: Tensor,
) -> Tensor:
    """Returns the loss, once the share `progress` of the span has passed.

    It takes `[T, B]` steps, the memory before them, their actions and `[T * B]` weights.
    """

    def distribution() -> Joint:
        features, _ = policy.unroll(steps, state, actions=actions)
        return distribution_of(policy, features, *merge_axes((steps.action_mask, actions)))

    assert policy.anchor is not None
    weight = FIRST_WEIGHT * (LAST_WEIGHT / FIRST_WEIGHT) ** tf.minimum(progress, 1.0)
    weight = tf.where(progress < 1, weight, 0.0)
    with tf.init_scope():  # So that they are no constants of the compiled program.
        values = list(map(tf.constant, policy.anchor.weights))
    with keras.StatelessScope(list(zip(policy.weights, values, strict=True))):
        clone = distribution()
    return weight * weighted_mean(clone.divergence(distribution()), weights)
