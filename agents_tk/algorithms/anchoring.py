"""An agent's side of its policy's `Anchor`."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from agents_tk.algorithms.gradients import Gradients, differentiate
from agents_tk.core.types import Tensor

# The clone's statistics weigh as much as this many times `anchor_steps` would.
_SPANS = 10


def prepare(agent: Any) -> None:
    """Takes the clone's weights as RL begins, and lets go of them once the pull has faded."""
    policy, span = agent.policy, agent.settings.anchor_steps
    if policy.anchor and span:
        before = policy.anchor
        policy.anchor = before.at(policy, int(agent.env_steps.numpy()), span)
        if before.start is None:
            # The first rollouts would otherwise shift every input under the clone's feet.
            policy.normalizer.count.assign(max(float(policy.normalizer.count), _SPANS * span))
            agent.continuity.forget_program(agent)


def with_pull(agent: Any, groups: Gradients, sequences: Callable[[], Sequence[Any]]) -> Gradients:
    """Adds the gradients of the pull on some sequences, as `Anchor.loss` takes them, if it acts."""
    policy, anchor, span = agent.policy, agent.policy.anchor, agent.settings.anchor_steps
    if not (anchor and anchor.weights and span):
        return groups
    given = sequences()
    with tf.GradientTape() as tape:
        progress = tf.cast(agent.env_steps.value - anchor.start, tf.float32) / span
        loss = anchor.loss(policy, progress, *given)
    ((places, gradients),) = differentiate(agent, tape, loss, policy).items()
    pull: dict[int, Tensor] = dict(zip(places, gradients, strict=True))
    return {
        key: [x + pull[place] if place in pull else x for place, x in zip(key, group, strict=True)]
        for key, group in groups.items()
    }
