"""What a run's logs show to be amiss, in plain words and with something to try."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from agents_tk.core.wording import number
from agents_tk.datasets.columns import names_dataset

LEAST_EPOCHS = 6
_RETURNS = "val_episode_return", "episode_return"
# A choice that is made more than 199 times in 200, and a standard deviation of 0.03.
_FLAT_ENTROPY, _NARROW_ENTROPY = 0.03, -2.1
_NOTHING_EXPLAINED, _LARGE_KL, _RUNAWAY = 0.1, 0.1, 10
# A change in the return counts if it is this many times its noise from epoch to epoch.
_CLEAR = 3


class Diagnosis(NamedTuple):
    """A finding, and its evidence with the way out."""

    title: str
    detail: str


@dataclasses.dataclass(frozen=True)
class _Trend:
    """A return over the epochs."""

    values: np.ndarray

    @property
    def last_third(self) -> np.ndarray:
        return self.values[2 * len(self.values) // 3 :]

    @property
    def gain(self) -> float:
        return float(self.last_third.mean() - self.values[0])

    def is_solved(self, start: float) -> bool:
        """Whether it has risen to a level that it keeps, as at the best that a task allows."""
        return bool(
            np.ptp(self.last_third) < 0.02 * (self.values[-1] - min(start, self.values.min()))
        )

    @property
    def noise(self) -> float:
        """From second differences, which a steady rise adds nothing to."""
        return float(np.median(np.abs(np.diff(self.values, 2)))) / (0.6745 * math.sqrt(6))


def diagnose(
    log: Mapping[str, np.ndarray], setup: Mapping[str, Any], continuous_size: int | None
) -> list[Diagnosis]:
    """Takes the columns of `read_log`, the settings, and an action's count of real numbers."""
    columns = {name: rows[:, 1] for name, rows in log.items() if len(rows)}
    if names_dataset(setup.get("env")):  # No return is that of play, and estimates are too noisy.
        return []
    if (epochs := len(columns.get("env_steps", ()))) and "episode_return" not in columns:
        detail = "So there is no return to go by. Give the env a time limit, or train for longer."
        return [Diagnosis("No episode has ended.", detail)]
    if epochs and "loss" not in columns:
        detail = "All its steps were warm-up. Train for longer, or lower warmup_steps."
        return [Diagnosis("The agent has not been updated.", detail)]
    returns = max((columns.get(x, np.zeros(0)) for x in _RETURNS), key=len)
    if min(len(returns), len(columns.get("episode_return", ()))) < LEAST_EPOCHS:
        detail = f"A diagnosis takes the returns of {LEAST_EPOCHS} epochs."
        return [Diagnosis("The run is too short to judge.", detail)]
    # Then there is nothing left to explain.
    if any(
        _Trend(x).is_solved(columns["episode_return"][0])
        for x in (returns, columns["episode_return"])
    ):
        columns.pop("explained_variance", None)
    return [
        *_of_returns(_Trend(returns), columns, not setup.get("monitor")),
        *_of_updates(columns, setup, continuous_size),
    ]


def _of_returns(
    trend: _Trend, columns: Mapping[str, np.ndarray], keeps_best: bool
) -> Iterator[Diagnosis]:
    late, margin, values = _late(trend.values), _CLEAR * trend.noise, trend.values
    before, after = (x.mean() for x in np.array_split(trend.last_third, 2))
    first, best, last = values[0], values.max(), values[-1]
    # Validation begins after an epoch of learning, which may have been all that there was to do.
    training = _Trend(columns["episode_return"])
    has_trained = training.gain > _CLEAR * training.noise
    start = min(first, training.values[0]) if has_trained else first
    if best - last > max(margin, 0.25 * (best - min(start, values.min()))):
        kept = " The best is in RUN/checkpoints/best." * keeps_best
        yield Diagnosis(
            "The return has fallen from its best.",
            f"It was {number(best)}, and has ended at {number(last)}.{kept} Next time, try "
            "a lower learning_rate.",
        )
    elif late - start <= margin:
        yield Diagnosis(
            "The return has not improved.",
            f"It began at {number(first)}, and is about {number(late)} in the last third. See "
            "whether the actions can change the reward, and whether chance ever finds one: "
            "`agents-tk check` shows what random play earns.",
        )
    elif after - before > max(2 * trend.noise, 0.05 * (late - start)):
        yield Diagnosis(
            "The return was still rising.",
            f"Within the last third it went from {number(before)} to {number(after)}. Resume with "
            "more --steps.",
        )
    trained = _late(columns["episode_return"])
    if (
        trained - late > max(margin, 0.25 * np.ptp(columns["episode_return"]))
        and "val_episode_return" in columns
    ):
        yield Diagnosis(
            "The greedy policy scores less than training did.",
            f"Validation gives {number(late)}, and training {number(trained)}. The policy may need "
            "its randomness to get unstuck: try `evaluate --sample`, or give it frame_stack or "
            "recurrent.",
        )


def _of_updates(
    columns: Mapping[str, np.ndarray], setup: Mapping[str, Any], continuous_size: int | None
) -> Iterator[Diagnosis]:
    floor = _NARROW_ENTROPY * continuous_size if continuous_size else _FLAT_ENTROPY
    entropy = columns.get("entropy", np.full(1, np.inf))
    is_judged = "entropy_coefficient" in setup and continuous_size is not None
    if is_judged and entropy[len(entropy) // 2 :].max() < floor:
        yield Diagnosis(
            "The entropy has collapsed.",
            f"It went from {number(entropy[0])} to {number(entropy[-1])}, so the policy has hardly "
            "explored in the second half of the run. Unless the return is all that you need, raise "
            "entropy_coefficient, or lower learning_rate.",
        )
    if (explained := _late(columns.get("explained_variance"))) < _NOTHING_EXPLAINED:
        yield Diagnosis(
            "The critic explains nothing.",
            f"Its explained variance is {number(explained)} in the last third, where 1 is all. "
            "Unless returns differ only by luck, the observation lacks what they depend on: add "
            "that, or try frame_stack, recurrent or a lower discount.",
        )
    if (kl := float(np.median(columns.get("approximate_kl", [0])))) > _LARGE_KL:
        yield Diagnosis(
            "The updates are too large.",
            f"The policy moves by a KL divergence of {number(kl)} an update, where 0.01 to 0.03 is "
            "usual. Lower learning_rate or update_epochs.",
        )
    sizes = np.abs(columns.get("q_value", np.zeros(1)))
    if sizes[-1] > _RUNAWAY * max(sizes[: len(sizes) // 2 + 1].max(), 1):
        yield Diagnosis(
            "The Q-values are running away.",
            f"They have grown to {number(sizes[-1])}, over {_RUNAWAY} times their size in the "
            "first half. Lower learning_rate or discount, or update the target less often.",
        )


def _late(values: np.ndarray | None) -> float:
    return math.nan if values is None else float(values[2 * len(values) // 3 :].mean())
