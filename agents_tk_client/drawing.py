"""The three ways from a network's scores to an action. A continuous one has bounds of ±1."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from agents_tk_client.spec import Spec

LOG_STD_RANGE = (-10.0, 2.0)


class Drawn(NamedTuple):
    """The `[B, N]` discrete and continuous elements of an action, each kind end to end."""

    choices: np.ndarray | None
    amounts: np.ndarray | None
    log_prob: np.ndarray | None = None


class Drawing:
    """Each rule is a method, from scores and a mask or None. With no generator it is greedy.

    `correlate` turns fresh normal noise into noise that lasts from step to step.
    """

    RULES = ("stochastic", "values", "squashed")

    def __init__(
        self,
        spec: Spec,
        arrays: Mapping[str, np.ndarray],
        generator: np.random.Generator | None,
        correlate: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self._correlate = correlate
        self._spec, self._arrays, self._generator = spec, arrays, generator
        self._counts = spec.choice_counts()
        self._starts = np.cumsum(self._counts) - self._counts

    def stochastic(self, scores: np.ndarray, mask: np.ndarray | None) -> Drawn:
        """There is a logit for each choice, and a mean for each continuous element."""
        is_mean = np.concatenate(
            [
                np.ones(math.prod(x.shape), bool)
                if x.choices is None
                else np.zeros(x.choices.sum(), bool)
                for x in self._spec.action.values()
            ]
        )
        logits, amounts = scores[:, ~is_mean], scores[:, is_mean]
        logits = logits if mask is None else np.where(mask, logits, -np.inf)
        choices = np.zeros((len(scores), len(self._counts)), np.int64)
        log_prob = np.zeros(len(scores))
        for element, (start, count) in enumerate(zip(self._starts, self._counts, strict=True)):
            own = logits[:, start : start + count]
            noise = self._generator.gumbel(size=own.shape) if self._generator else 0
            choices[:, element] = chosen = np.argmax(own + noise, axis=1)
            log_prob += own[np.arange(len(own)), chosen] - np.logaddexp.reduce(own, axis=1)
        if amounts.size:
            noise, log_std = self._normal(amounts.shape), self._arrays["log_std"]
            amounts = amounts + np.exp(log_std) * noise
            log_prob -= np.sum(noise**2 / 2 + log_std + math.log(2 * math.pi) / 2, axis=1)
        return Drawn(choices, amounts, log_prob.astype(np.float32))

    def values(self, scores: np.ndarray, mask: np.ndarray | None) -> Drawn:
        """There is a value for each combination of choices, the last changing fastest."""
        combinations = np.indices(self._counts.tolist()).reshape(len(self._counts), -1).T
        values = self._sometimes_at_random(scores, lambda generator: generator.random(scores.shape))
        if mask is not None:
            values = np.where(mask[:, combinations + self._starts].all(axis=2), values, -np.inf)
        return Drawn(combinations[np.argmax(values, axis=1)], None)

    def squashed(self, scores: np.ndarray, mask: np.ndarray | None) -> Drawn:
        """There are means, and unless there is a `spread`, as many `log_std`s after them."""
        noise = self._normal((len(scores), len(self._arrays["action_scale"])))
        noise = self._correlate(noise) if self._correlate else noise
        if "spread" in self._arrays:
            amounts = np.tanh(scores) + self._arrays["spread"] * noise
        else:
            mean, log_std = np.split(scores, 2, axis=1)
            std = np.exp(np.clip(log_std, *LOG_STD_RANGE))
            amounts = np.tanh(mean + std * noise)
        return Drawn(None, self._sometimes_at_random(amounts.clip(-1, 1), lambda _: _evened(noise)))

    def _normal(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._generator.standard_normal(shape) if self._generator else np.zeros(shape)

    def _sometimes_at_random(
        self, rows: np.ndarray, draw: Callable[[np.random.Generator], np.ndarray]
    ) -> np.ndarray:
        if not self._generator:
            return rows
        explores = self._generator.random((len(rows), 1)) < self._arrays["epsilon"]
        return np.where(explores, draw(self._generator), rows) if explores.any() else rows


def _evened(noise: np.ndarray) -> np.ndarray:
    """Makes normal noise uniform from -1 to 1, and keeps its correlation."""
    return np.vectorize(math.erf)(noise / math.sqrt(2))
