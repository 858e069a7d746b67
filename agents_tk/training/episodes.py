"""Returns and lengths of the episodes played in training."""

import collections
import math
from typing import NamedTuple

import tensorflow as tf

from agents_tk.types import Logs, Rollout, Tensor

RECENT_EPISODES = 100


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
    gains = tf.stack([transitions.reward * valid, valid], axis=-1)
    # All that an env gained up to its last end belongs to finished episodes.
    rows = tf.range(ended.shape[0])[:, None]
    is_over = (rows <= tf.reduce_max(tf.where(ended, rows, -1), axis=0))[..., None]
    gains = tf.concat([gains[:1] + unfinished, gains[1:]], axis=0)
    unfinished = tf.reduce_sum(tf.where(is_over, 0.0, gains), 0)
    returns, lengths = tf.unstack(tf.reduce_sum(tf.where(is_over, gains, 0.0), (0, 1)))
    return unfinished, Totals(tf.reduce_sum(tf.cast(ended, tf.float32)), returns, lengths)


class RecentEpisodes:
    """Averages the fewest latest executions that hold `RECENT_EPISODES` episodes."""

    def __init__(self) -> None:
        self.totals: collections.deque[Totals] = collections.deque()

    def add(self, totals: Totals) -> None:
        """Takes in the episodes of one execution."""
        if totals.episodes:
            self.totals.append(totals)
            count = sum(earlier.episodes for earlier in self.totals)
            while count - self.totals[0].episodes >= RECENT_EPISODES:
                count -= self.totals.popleft().episodes

    def logs(self) -> Logs:
        """Before the first episode ends, the return is -inf: a NaN would break Keras's monitors."""
        if not self.totals:
            return {"episode_return": -math.inf, "episode_length": 0.0}
        episodes, returns, lengths = map(sum, zip(*self.totals, strict=True))
        return {"episode_return": returns / episodes, "episode_length": lengths / episodes}
