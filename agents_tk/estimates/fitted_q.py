"""The return of a policy from logged episodes, and whether they can support that."""

import math
from typing import Any

import numpy as np

from agents_tk.datasets.conforming import actions_for
from agents_tk.datasets.dataset import NO_SUCCESSOR, Dataset, choice_names, leaves, stream
from agents_tk.estimates.asking import Asked
from agents_tk.estimates.features import (
    Reader,
    Vectors,
    observation_reader,
    reader,
    rows_at_once,
    sample_of,
)
from agents_tk.estimates.q_fitting import FITS, Problem, fitted_returns
from agents_tk.estimates.result import (
    FEWEST_EFFECTIVE_ROWS,
    FITTED_Q,
    MOST_UNSUPPORTED,
    Estimate,
)
from agents_tk.estimates.support import CANDIDATES, PROBES, lonely_share

_MOST_ROWS, _MOST_STARTS, _FEWEST_EPISODES = 2**17, 2**13, 10
_NEIGHBOURS, _ROUNDING = 100, 1e-10
_ONLY_A_MODEL = (
    "The interval is the spread of a few fitted models. It misses any error that they share, as "
    "they do where the observation leaves out something that matters."
)
_CONTINUOUS = (
    "its actions are continuous, so it lacks the policy's very own, and a model's guess at them "
    "can be far off. Score the policy on an env, or in a canary."
)


def judged(asked: Asked, data: Dataset, seed: int) -> Estimate:
    """Fits the values several times, each time with other weights on the episodes."""
    steps, generator = data.steps, stream("rows", seed)
    starts, weights = data.episode_starts, _bootstrap(data, seed)
    lengths = np.diff(starts, append=len(data))
    episode = np.repeat(np.arange(len(starts)), lengths)
    places = generator.permutation(len(data))[:_MOST_ROWS]
    rows, begun = data.rows[places], generator.permutation(len(starts))[:_MOST_STARTS]
    seen, (taken, chosen) = observation_reader(data), _action_readers(asked, data)
    horizon, has_next = int(lengths.max()), steps.following[rows] != NO_SUCCESSOR
    # An end that comes only when time is up says nothing of what its step would have led to.
    is_last = ~has_next & (
        ~steps.terminated[rows] | (places - starts[episode[places]] == horizon - 1)
    )
    goes_on = has_next & ~steps.terminated[rows]
    following, firsts = np.where(goes_on, steps.following[rows], rows), data.rows[starts[begun]]
    observed, actions = seen(rows), taken(rows)
    problem = Problem(
        np.hstack([observed, actions]),
        np.hstack([seen(following), chosen(following)]),
        steps.reward[rows],
        goes_on,
        is_last,
        weights[:, episode[places]],
        np.hstack([seen(firsts), chosen(firsts)]),
        weights[:, begun],
    )
    count = max(len(choice_names(leaf)) for leaf in leaves(asked.spec.action))
    agreeing, unsupported = _support(observed, actions, chosen(rows[:PROBES]), count)
    # One decision that the log has not tried makes a guess of the rest of its episode.
    guessed = 1 - float(np.mean((1 - unsupported) ** lengths))
    is_bounded = data.has_episodes and guessed <= MOST_UNSUPPORTED
    found = _estimate(
        data, fitted_returns(problem, horizon, seed), agreeing * len(data), is_bounded
    )
    if guessed > MOST_UNSUPPORTED and any(x.dtype.kind == "f" for x in leaves(asked.spec.action)):
        return found.doubting(_CONTINUOUS)
    if guessed > MOST_UNSUPPORTED:
        return found.doubting(
            f"about {guessed:.0%} of its episodes have an observation for which no like row has "
            "the policy's action. Log with more exploration, or train a policy that keeps closer "
            "to the log."
        )
    if found.effective_rows < FEWEST_EFFECTIVE_ROWS or len(starts) < _FEWEST_EPISODES:
        return found.doubting(
            f"it has {len(starts):,} episode(s), and {found.effective_rows:.0f} rows with the "
            "policy's own action. Log for longer."
        )
    return found.noting(_ONLY_A_MODEL) if data.has_episodes else found


def of_the_log(data: Dataset, seed: int) -> Estimate:
    """Returns the log's own mean return, with errors that pair with those of `judged`."""
    draws = np.array([_logged_return(data, weights) for weights in _bootstrap(data, seed)])
    values = draws - draws.mean() + _logged_return(data)
    return _estimate(data, values, len(data), len(data.episode_starts) > 1)


def _logged_return(data: Dataset, weights: Any = 1.0) -> float:
    """Episodes that were cut off go on as the others did (Kaplan and Meier 1958).

    So it is over as many steps as a policy's estimate is.
    """
    lengths = np.diff(starts := data.episode_starts, append=len(data))
    times = np.arange(len(data)) - np.repeat(starts, lengths)
    weights = np.repeat(np.broadcast_to(weights, lengths.shape), lengths)
    rewards, ends = (
        np.bincount(times, weights * x[data.rows]) / np.bincount(times, weights)
        for x in (data.steps.reward, data.steps.terminated)
    )
    return float(rewards @ np.append(1, np.cumprod(1 - ends)[:-1]))


def _bootstrap(data: Dataset, seed: int) -> np.ndarray:
    """Returns each fit's weight on each episode (Rubin 1981)."""
    return stream("bootstrap", seed).exponential(size=(FITS, len(data.episode_starts)))


def _estimate(data: Dataset, values: np.ndarray, effective: float, is_bounded: bool) -> Estimate:
    # Each fit varies about as much as another log would, so their spread is the standard error.
    errors, slack = (values - values.mean()) / math.sqrt(FITS), 0.0 if is_bounded else math.inf
    figures = float(values.mean()), FITTED_Q, len(data), effective, _logged_return(data)
    return Estimate(*figures, errors, (slack, slack), is_return=data.has_episodes)


def _action_readers(asked: Asked, data: Dataset) -> tuple[Reader, Reader]:
    """Returns readers of the logged actions, and of the policy's."""
    specs, actions = leaves(data.spec.observation), actions_for(data, asked.spec)
    sample, size = sample_of(data.rows, specs), rows_at_once(specs)
    vectors = Vectors(leaves(asked.spec.action), [x[sample] for x in actions])
    taken = reader(vectors, lambda rows: [x[rows] for x in actions], size)
    return taken, reader(vectors, asked.actions, size)


def _support(
    observed: np.ndarray, taken: np.ndarray, chosen: np.ndarray, choices: int
) -> tuple[float, float]:
    """Returns the shares of rows that have the `chosen` action, and no neighbour with it.

    A near action is no support: a small, steady bias in each step can topple what the log kept up.
    """
    observed, taken = observed[:CANDIDATES], taken[:CANDIDATES]

    def has_match(row: int, near: np.ndarray) -> bool:
        return bool((np.square(taken[near] - chosen[row]).sum(1) < _ROUNDING).any())

    agrees = np.square(chosen - taken[: len(chosen)]).sum(1) < _ROUNDING
    return float(agrees.mean()), lonely_share(observed, max(_NEIGHBOURS, 10 * choices), has_match)
