"""The rewards that are learnt from, which are not those that are logged as the return."""

from typing import Any

import tensorflow as tf

from agents_tk.collectors.totals import Totals
from agents_tk.core.tensors import flatten_rows, merge_axes, weighted_mean
from agents_tk.core.types import Logs, Rollout, Tensor, Transition

INTRINSIC = "intrinsic_reward"
# A continuous action counts by which of this many equal parts of its range it is in.
ACTION_PARTS = 4


def log_names(agent: Any) -> tuple[str, ...]:
    """Names the figures of the agent's updates, and any of its rewards."""
    return agent.log_names + (INTRINSIC,) * (agent.intrinsic is not None)


def for_learning(agent: Any, rollout: Rollout, totals: Totals) -> tuple[Rollout, Logs]:
    """Clips the env's rewards, and adds any intrinsic ones, whose mean it also returns.

    `totals` are those of the episodes that end in the rollout.
    """
    data, logs = rollout.transitions, {}
    reward = data.reward
    if (size := agent.coefficients["reward_clip"]) is not None:
        reward = tf.clip_by_value(reward, -size, size)
    if agent.intrinsic is not None:
        weights = merge_axes(tf.cast(data.valid, tf.float32))
        bonus = agent.coefficients["intrinsic_coefficient"] * _bonus(agent, data, weights)
        reward += tf.reshape(bonus, reward.shape)
        logs[INTRINSIC] = weighted_mean(bonus, weights)
    if getattr(agent.settings, "normalize_rewards", False):
        ends = data.terminated, tf.cast(data.valid, tf.float32), totals.episodes, totals.lengths
        agent.reward_offset.update(reward, *ends)
    return rollout._replace(transitions=data._replace(reward=reward)), logs


def _bonus(agent: Any, data: Transition, weights: Tensor) -> Tensor:
    before, after = (
        agent.intrinsic.code(observation, agent.policy.normalizer(observation))
        for observation in merge_axes((data.step.observation, data.next_step.observation))
    )
    parts = [
        tf.clip_by_value((x + 1) / 2 * ACTION_PARTS, 0, ACTION_PARTS - 1)
        if x.dtype.is_floating
        else x
        for x in tf.nest.flatten(merge_axes(data.action))
    ]
    action = tf.concat([flatten_rows(tf.cast(x, tf.int32)) for x in parts], 1)
    return agent.intrinsic.record(before, action, after, weights)
