"""Returns and advantages over `[T, B]` rollouts."""

import tensorflow as tf

from agents_tk.tensors import scan
from agents_tk.types import Tensor


def generalized_advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    discount: float,
    gae_lambda: float,
) -> Tensor:
    """GAE (Schulman et al. 2016): A_t = δ_t + discount · λ · A_{t+1}, within an episode.

    `next_values` are those of the true successors. A time limit ends the sum but keeps the
    bootstrap. Termination drops the bootstrap too, whether or not the time was also up.
    """
    errors = rewards + tf.where(terminated, 0.0, discount * next_values) - values
    decays = tf.where(terminated | truncated, 0.0, discount * gae_lambda)

    def step(later: Tensor, row: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        advantage = row[0] + row[1] * later
        return advantage, advantage

    return scan(step, tf.zeros_like(errors[0]), (errors, decays), reverse=True)[1]


def accumulated_rewards(
    start: Tensor, rewards: Tensor, ended: Tensor, discount: float
) -> tuple[Tensor, Tensor]:
    """Forward sums G_t = discount · G_{t-1} + r_t, which begin anew after each episode's end.

    Returns the `[B]` sums that carry on into the next rollout, and the `[T, B]` sums.
    """

    def step(earlier: Tensor, row: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        total = discount * earlier + row[0]
        return tf.where(row[1], 0.0, total), total

    return scan(step, start, (rewards, ended))
