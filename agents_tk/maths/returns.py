"""Returns and advantages over `[T, B]` rollouts."""

import itertools
import operator

import numpy as np
import tensorflow as tf

from agents_tk.core.types import Tensor


def one_step_errors(
    rewards: Tensor, values: Tensor, next_values: Tensor, terminated: Tensor, discount: Tensor
) -> Tensor:
    """δ_t = r_t + discount · next_value_t - value_t, with no bootstrap after termination."""
    return rewards + tf.where(terminated, 0.0, discount * next_values) - values


def generalized_advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    discount: Tensor,
    gae_lambda: Tensor,
) -> Tensor:
    """GAE (Schulman et al. 2016): A_t = δ_t + discount · λ · A_{t+1}, within an episode.

    `next_values` are those of the true successors. A time limit ends the sum but keeps the
    bootstrap. Termination drops the bootstrap too, whether or not the time was also up. Rewards and
    values may have parts on a last axis, which are estimated apart.
    """
    if len(rewards.shape) == 3:
        parts = zip(*(tf.unstack(x, axis=2) for x in (rewards, values, next_values)), strict=True)
        rest = terminated, truncated, discount, gae_lambda
        return tf.stack([generalized_advantages(x, y, z, *rest) for x, y, z in parts], 2)
    errors = one_step_errors(rewards, values, next_values, terminated, discount)
    decays = tf.where(terminated | truncated, 0.0, discount * gae_lambda)
    return _recur(errors, decays, ahead=1)


def lambda_returns(
    rewards: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    discount: Tensor,
    mixing: Tensor,
) -> Tensor:
    """G_t = r_t + discount · ((1 - λ) · next_value_t + λ · G_{t+1}), where λ is `mixing`.

    A time limit or the rollout's end leaves only the bootstrap. Termination drops that too.
    """
    # G_{t+1} - next_value_t is an advantage, if each value is the one that the step before saw.
    values = tf.concat([tf.zeros_like(next_values[:1]), next_values[:-1]], axis=0)
    return values + generalized_advantages(
        rewards, values, next_values, terminated, truncated, discount, mixing
    )


def imagined_returns(
    rewards: Tensor, next_values: Tensor, discounts: Tensor, mixing: Tensor
) -> Tensor:
    """`lambda_returns` where no end is certain, and each row has a discount of its own."""
    is_last = tf.range(rewards.shape[0])[:, None] == rewards.shape[0] - 1
    traces = tf.where(is_last, 0.0, discounts * mixing)
    return _recur(rewards + (discounts - traces) * next_values, traces, ahead=1)


def v_trace(
    errors: Tensor, ratios: Tensor, decays: Tensor, v_trace_lambda: Tensor, largest_ratio: Tensor
) -> tuple[Tensor, Tensor]:
    """V-trace (Espeholt et al. 2018). Returns each target less its value, and the advantages.

    `errors` are the one-step errors δ, and `ratios` the learner's probabilities over the actor's.
    `decays` is the discount, or 0 where an episode ends. Weights are capped at `largest_ratio`,
    and traces also at 1.
    """
    weights = tf.minimum(ratios, largest_ratio)
    traces = decays * v_trace_lambda * tf.minimum(weights, 1.0)
    corrections = _recur(weights * errors, traces, ahead=1)
    return corrections, weights * (errors + decays * _following(corrections))


def upgoing_advantages(errors: Tensor, decays: Tensor) -> Tensor:
    """UPGO's return less the value (Vinyals et al. 2019), which may be negative.

    The return goes on through each next action that was at least as good as expected, and else
    bootstraps.
    """
    return _recur(errors, tf.where(_following(errors) >= 0, decays, 0.0), ahead=1)


def search_returns(
    rewards: Tensor, estimates: Tensor, factors: Tensor, is_cut: Tensor, mixing: Tensor
) -> Tensor:
    """G_t = (1 - λ) · estimate_t + λ · (r_t + factor_t · G_{t+1}), where λ is `mixing`.

    A factor is the discount, negated where the turn passes, and 0 at a true end. λ is 0 where a row
    `is_cut`, and in the last row unless its factor is 0.
    """
    is_last = tf.range(rewards.shape[0])[:, None] == rewards.shape[0] - 1
    shares = tf.where(is_cut | (is_last & (factors != 0)), 0.0, mixing)
    return _recur(estimates + shares * (rewards - estimates), shares * factors, ahead=1)


def n_step_returns(
    rewards: Tensor, terminated: Tensor, last_row: Tensor, discount: Tensor, n_step: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Sums up to `n_step` rewards from each row of `[L + n_step - 1, B]` windows.

    Each window's own rows go up to its `last_row`. Returns three `[L, B]` tensors: the discounted
    sums, the weight of the value that follows each, and the row on which each ends.
    """
    rows = np.arange(rewards.shape[0], dtype=np.int32)[:, None]
    length = len(rows) - n_step + 1
    rewards = tf.where(rows <= last_row, rewards, 0.0)
    powers = [1.0, *itertools.accumulate([discount] * n_step, operator.mul)]
    sums = tf.add_n([powers[ahead] * rewards[ahead:][:length] for ahead in range(n_step)])
    ends = tf.minimum(rows[n_step - 1 :], last_row)
    weights = tf.gather(tf.stack(powers), tf.maximum(ends - rows[:length] + 1, 0))
    is_over = (ends == last_row) & tf.reduce_any(terminated & (rows == last_row), axis=0)
    return sums, tf.where(is_over, 0.0, weights), ends


def accumulated_rewards(
    start: Tensor, rewards: Tensor, ended: Tensor, discount: Tensor
) -> tuple[Tensor, Tensor]:
    """Forward sums G_t = discount · G_{t-1} + r_t, which begin anew after each episode's end.

    Returns the `[B]` sums that carry on into the next rollout, and the `[T, B]` sums.
    """
    decays = tf.where(ended, 0.0, discount)
    first = rewards[:1] + discount * start
    sums = _recur(tf.concat([first, rewards[1:]], 0), tf.roll(decays, 1, 0), ahead=-1)
    return tf.where(ended[-1], 0.0, sums[-1]), sums


def _following(rows: Tensor) -> Tensor:
    return tf.concat([rows[1:], tf.zeros_like(rows[:1])], axis=0)


def _recur(terms: Tensor, factors: Tensor, ahead: int) -> Tensor:
    """Solves x_t = terms_t + factors_t · x_{t + ahead}, where x is 0 outside the rows.

    Each pass doubles the rows that are summed (Hillis and Steele 1986), so 128 rows take 7.
    """
    length = terms.shape[0]

    def double(reach: Tensor, sums: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        wanted = tf.range(length) + ahead * reach
        rows = tf.clip_by_value(wanted, 0, length - 1)
        weights = tf.where((rows == wanted)[:, None], weights, 0.0)
        return 2 * reach, sums + weights * tf.gather(sums, rows), weights * tf.gather(weights, rows)

    return tf.while_loop(lambda reach, *_: reach < length, double, (1, terms, factors))[1]
