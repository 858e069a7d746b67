"""The wrappers that stood between an env and a policy in training."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, Literal, Self, get_args

import numpy as np

from exporters.formats.specs import ArraySpec

OBSERVATION, ACTION = "observation", "action"
# Keys of the manifest. `describe` also has the first.
FOLDED, EXPECTED = "folded_wrappers", "expected_wrappers"
STACK = "wrapper_stack"
# What playing has shown of a wrapper. Each outweighs those before it.
Verdict = Literal["unwatched", "harmless", "changes"]
# The name of a wrapper, and the part that it changes.
Change = tuple[str, str]


@dataclasses.dataclass(frozen=True)
class Affine:
    """The map `clip((x - center) * scale + offset, low, high)`, element by element."""

    center: Any = 0.0
    scale: Any = 1.0
    offset: Any = 0.0
    low: Any = -np.inf
    high: Any = np.inf

    def apply(self, x: np.ndarray) -> np.ndarray:
        """Returns what the map gives."""
        return np.clip((x - self.center) * self.scale + self.offset, self.low, self.high)

    def then(self, after: "Affine") -> "Affine":
        """Returns the map that applies this one, and then another. Both scales are positive."""
        # From a file, they are lists.
        center, scale, offset, low, high = (np.asarray(x, float) for x in vars(self).values())
        offset = (offset - after.center) * after.scale + after.offset
        return Affine(center, scale * after.scale, offset, after.apply(low), after.apply(high))

    def undo(self, y: np.ndarray) -> np.ndarray:
        """Returns an `x` that gives `y`."""
        return (y - self.offset) / np.where(np.equal(self.scale, 0), 1, self.scale) + self.center


@dataclasses.dataclass(frozen=True)
class Moments:
    """What a normalising wrapper has seen."""

    mean: Any
    variance: Any
    count: float


@dataclasses.dataclass(frozen=True)
class Wrapper:
    """What one wrapper does to observations, or to actions.

    Attributes:
        name: Its class.
        part: `OBSERVATION` or `ACTION`.
        inner: That part's spec on the side of the env, if the wrapper is affine.
        affine: Its map, if it is affine and known: outwards for observations, inwards for actions.
        epsilon: What it adds to the variance, if it normalises.
        moments: Its statistics, once it has been trained under.
        sees_both: Whether what it does to its part may depend on the other part.
        verdict: What it has been seen to do, if only playing can tell. Until it is known to be
            harmless, it counts as a change.
    """

    name: str
    part: str
    inner: ArraySpec | None = None
    affine: Affine | None = None
    epsilon: float | None = None
    moments: Moments | None = None
    sees_both: bool = False
    verdict: Verdict | None = None

    def with_moments(self, moments: Moments) -> Self:
        """Returns a normalising wrapper that has seen this much."""
        scale = 1 / np.sqrt(np.asarray(moments.variance, float) + (self.epsilon or 0))
        return dataclasses.replace(self, affine=Affine(moments.mean, scale), moments=moments)


@dataclasses.dataclass(frozen=True)
class WrapperStack:
    """The wrappers that may change observations or actions, from the env outwards.

    Attributes:
        wrappers: One that changes both is listed twice.
        raw_fits: Whether the bare env's observations have the shapes that the policy sees.
    """

    wrappers: tuple[Wrapper, ...] = ()
    raw_fits: bool = True

    def acting(self) -> list[Wrapper]:
        """Returns those that are not known to be harmless."""
        return [x for x in self.wrappers if x.verdict != "harmless"]

    def folded(self, part: str | None = None) -> list[Wrapper]:
        """Returns those that an export applies: affine ones, with only the like outside them."""
        acting = enumerate(self.acting())
        return [x for index, x in acting if self._folds(index) and part in (None, x.part)]

    def bare_observation(self, rows: np.ndarray) -> np.ndarray:
        """Returns observations as they were before the folded wrappers."""
        if not (folded := self.folded(OBSERVATION)) or not folded[0].inner:
            return rows
        for affine in filter(None, (wrapper.affine for wrapper in reversed(folded))):
            rows = affine.undo(rows.astype(float))
        return folded[0].inner.nearest(rows)

    def expected(self) -> list[Wrapper]:
        """Returns the rest, which whoever serves the export must apply."""
        return [x for index, x in enumerate(self.acting()) if not self._folds(index)]

    def unnoticed(self) -> list[Wrapper]:
        """Returns the expected ones, if no error would tell a client that leaves them out."""
        return [x for x in self.expected() if x.part == ACTION or self.raw_fits]

    def affine_among(self, names: Sequence[str]) -> list[str]:
        """Returns those of the names that its affine wrappers have."""
        return [x.name for x in self.wrappers if x.inner and x.name in names]

    def moments(self) -> list[Moments | None]:
        """Returns the statistics of each normalising wrapper."""
        return [x.moments for x in self.wrappers if x.epsilon is not None]

    def with_moments(self, moments: Sequence[Moments | None]) -> Self:
        """Returns the stack with other statistics, where any are given."""
        given = iter(moments)
        wrappers = [
            x.with_moments(new) if x.epsilon is not None and (new := next(given)) else x
            for x in self.wrappers
        ]
        return dataclasses.replace(self, wrappers=tuple(wrappers))

    def changes(self) -> set[Change]:
        """Returns those that playing has shown."""
        return {(x.name, x.part) for x in self.wrappers if x.verdict == "changes"}

    def with_changes(self, changes: Collection[Change]) -> Self:
        """Returns the stack once these have been seen too."""
        return self._judged(dict.fromkeys(changes, "changes"))

    def watched(self) -> Self:
        """Returns the stack after playing that has shown no further change."""
        return self._judged({(x.name, x.part): "harmless" for x in self.wrappers})

    def after_training(self) -> Self:
        """Returns the stack as training is expected to leave it, in all but its numbers."""
        return self.watched().with_moments([Moments(0.0, 1.0, 0)] * len(self.moments()))

    def carrying(self, earlier: "WrapperStack") -> Self:
        """Takes up a stack's verdicts, and any statistics that it lacks if the two are alike."""
        stack = self._judged({(x.name, x.part): x.verdict for x in earlier.wrappers if x.verdict})
        ours, theirs = (
            [(x.name, x.part) for x in each.watched().acting()] for each in (stack, earlier)
        )
        if ours != theirs or len(self.moments()) != len(earlier.moments()):
            return stack
        pairs = zip(self.moments(), earlier.moments(), strict=True)
        return stack.with_moments([own or kept for own, kept in pairs])

    def obstacle(self) -> str | None:
        """Says why an export would be wrong, unless the serving side applies some wrappers."""
        if not (unnoticed := self.unnoticed()):
            return None
        reason = "An export can hold only wrappers that normalise, rescale or clip"
        if any(x.epsilon is not None and not x.moments for x in unnoticed):
            reason = "The agent has no statistics for that until `fit` has run in this env"
        if any(x.verdict == "unwatched" for x in self.wrappers):
            reason = "What your own wrapper changes is unknown until `fit` has run in this env"
        return (
            f"The env is wrapped in {', '.join(dict.fromkeys(x.name for x in unnoticed))}. "
            f"{reason}, and a client that left a wrapper out would get wrong actions and no error. "
            "Build the change into the env or the `encoder`. Or apply it on the serving side, and "
            "say so with `wrappers_applied=True`, or `--wrappers-applied` on the command line."
        )

    def record(self) -> dict[str, Any]:
        """Returns what the manifest says of them."""
        expected = [
            {"name": x.name, "changes": x.part} | (_plain(x.affine) if x.affine else {})
            for x in self.expected()
        ]
        parts = {FOLDED: [x.name for x in self.folded()], EXPECTED: expected}
        whole = {STACK: self.to_json()} if self.wrappers else {}
        return {key: value for key, value in parts.items() if value} | whole

    def to_json(self) -> dict[str, Any]:
        """Returns the stack as plain values."""
        return _plain(self)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        """Undoes `to_json`."""
        kinds = {"inner": ArraySpec, "affine": Affine, "moments": Moments}
        wrappers = [
            Wrapper(**x | {key: kind(**x[key]) for key, kind in kinds.items() if x[key]})
            for x in values["wrappers"]
        ]
        return cls(tuple(wrappers), values["raw_fits"])

    def _folds(self, index: int) -> bool:
        outer = self.acting()[index:]
        return all(x.affine for x in outer if x.part == outer[0].part or x.sees_both)

    def _judged(self, verdicts: dict[Change, Verdict]) -> Self:
        def judged(x: Wrapper) -> Wrapper:
            if not x.verdict:
                return x
            both = x.verdict, verdicts.get((x.name, x.part), x.verdict)
            verdict = max(both, key=get_args(Verdict).index)
            return x if verdict == x.verdict else dataclasses.replace(x, verdict=verdict)

        return dataclasses.replace(self, wrappers=tuple(map(judged, self.wrappers)))


def _plain(value: Any) -> Any:
    if isinstance(value, ArraySpec):
        return value.to_json()
    if dataclasses.is_dataclass(value):
        return {name: _plain(x) for name, x in vars(value).items()}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
