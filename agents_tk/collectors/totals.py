"""Following the return and the length of each env's episode."""

from typing import NamedTuple

import tensorflow as tf

from agents_tk.core.types import Rollout, Tensor


class Totals(NamedTuple):
    """Sums over finished episodes."""

    episodes: Tensor
    returns: Tensor
    lengths: Tensor


def follow_episodes(unfinished: Tensor, rollout: Rollout) -> tuple[Tensor, Totals]:
    """Adds a rollout to `unfinished`, the `[B, 2]` return and length of each env's episode."""
    if tf.is_tensor(rollout.totals):
        return unfinished, Totals(*tf.unstack(rollout.totals))
    transitions = rollout.transitions
    valid = tf.cast(transitions.valid, tf.float32)
    ended = transitions.terminated | transitions.truncated
    rewards = rollout.own_rewards if tf.is_tensor(rollout.own_rewards) else transitions.reward
    gains = tf.stack([rewards * valid, valid], axis=-1)
    # All that an env gained up to its last end belongs to finished episodes.
    rows = tf.range(ended.shape[0])[:, None]
    is_over = (rows <= tf.reduce_max(tf.where(ended, rows, -1), axis=0))[..., None]
    gains = tf.concat([gains[:1] + unfinished, gains[1:]], axis=0)
    unfinished = tf.reduce_sum(tf.where(is_over, 0.0, gains), 0)
    returns, lengths = tf.unstack(tf.reduce_sum(tf.where(is_over, gains, 0.0), (0, 1)))
    return unfinished, Totals(tf.reduce_sum(tf.cast(ended, tf.float32)), returns, lengths)


def with_totals(unfinished: Tensor, rollout: Rollout) -> tuple[Tensor, Rollout]:
    """Like `follow_episodes`, but puts the totals into a rollout that will be learnt from later."""
    unfinished, totals = follow_episodes(unfinished, rollout)
    return unfinished, rollout._replace(totals=tf.stack(totals), own_rewards=())
