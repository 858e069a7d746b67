"""What checking an env has found."""

import dataclasses
import textwrap
from typing import Any

Figures = dict[str, Any]
_WIDTH, _LABEL_WIDTH = 100, 14


@dataclasses.dataclass(repr=False)
class EnvReport:
    """Prints as a table. A figure is empty or None if the play has not come that far.

    Attributes:
        env: The env's id or class.
        kind: How `fit` would step it.
        specs: Each array of the observation, the action and the mask, by its path.
        num_envs: How many were played side by side.
        steps: The steps that they took, in all.
        steps_per_second: Of the envs alone, stepped from Python.
        time_limit: The env's own limit on an episode, if that is known.
        reward: The `mean`, `std`, `min` and `max` of a step's.
        episodes: How many have `terminated`, and how many were `truncated`.
        episode_length: Those four figures, of the episodes that have ended.
        episode_return: Likewise. A game has none, since both sides are played.
        legal_choices: Likewise, of the choices that a mask allows.
        info: Likewise for each key that holds a number, with the `count` of steps that had it.
        faults: The rules that it breaks.
        warnings: Likely mistakes, which `fit` would not refuse.
        notes: What is worth knowing, and may well be meant.
    """

    env: str
    kind: str | None = None
    specs: dict[str, str] = dataclasses.field(default_factory=dict)
    num_envs: int = 0
    steps: int = 0
    steps_per_second: float | None = None
    time_limit: int | None = None
    reward: Figures | None = None
    episodes: dict[str, int] = dataclasses.field(default_factory=dict)
    episode_length: Figures | None = None
    episode_return: Figures | None = None
    legal_choices: Figures | None = None
    info: dict[str, Figures] = dataclasses.field(default_factory=dict)
    faults: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """Returns the attributes as plain values."""
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        rows = [*self.specs.items(), *(self._play_rows() if self.steps else ())]
        width = max([_LABEL_WIDTH, *(len(label) for label, _ in rows)])
        lines = [f"{self.env}: {self.kind}" if self.kind else self.env]
        lines += [f"  {label:{width}}  {' '.join(text.split())}" for label, text in rows]
        findings = {"fault": self.faults, "warning": self.warnings, "note": self.notes}
        for label, texts in findings.items():
            lines += [_wrapped(f"{label}: {text}") for text in texts]
        counts = f"{len(self.faults)} fault(s), {len(self.warnings)} warning(s)."
        return "\n".join([*lines, counts if self.faults or self.warnings else "No fault found."])

    def _play_rows(self) -> list[tuple[str, str]]:
        speed = f", at {self.steps_per_second:,.0f} a second" if self.steps_per_second else ""
        ends = ", ".join(f"{count:,} {how}" for how, count in self.episodes.items())
        limit = f"time limit {self.time_limit:,}" if self.time_limit else "no known time limit"
        figures = {
            "legal choices": self.legal_choices,
            "reward": self.reward,
            "episode length": self.episode_length,
            "episode return": self.episode_return,
        }
        return [
            ("random play", f"{self.steps:,} steps in {self.num_envs} env(s){speed}"),
            ("episodes", f"{ends}; {limit}"),
            *((label, _worded(x)) for label, x in figures.items() if x),
            *(
                (f"info/{key}", f"{_worded(x)}, in {x['count']:,} steps")
                for key, x in self.info.items()
            ),
        ]


def _worded(x: Figures) -> str:
    if x["min"] == x["max"]:
        return f"always {x['min']:.4g}"
    return f"mean {x['mean']:.4g}, std {x['std']:.3g}, from {x['min']:.4g} to {x['max']:.4g}"


def _wrapped(text: str) -> str:
    return textwrap.fill(
        text, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
