"""Asking any kind of policy what it would have done in a log's rows."""

import inspect
from typing import Any

import numpy as np

from agents_tk.core.specs import as_served, choice_counts
from agents_tk.core.types import Nest
from agents_tk.datasets.conforming import inputs_for
from agents_tk.datasets.dataset import Dataset, choice_names, leaves, rows_of, stream
from exporters.formats.arrays import MASK_KEY, as_values, cast_batch
from exporters.formats.specs import ArraySpec, PolicySpec, leaves_like, named_leaves, pack
from exporters.runtime.interface import PROBABILITIES


class Asked:
    """A policy, with a log's observations as it takes them.

    Args:
        policy: What has `act` and `spec`, a function of one observation, or None for chance.
        data: The log.
        greedy: Whether a trained policy takes its best actions, or draws them.
        seed: Seeds chance.

    Attributes:
        spec: What the policy takes and gives.
    """

    def __init__(self, policy: Any, data: Dataset, greedy: bool, seed: int) -> None:
        self._policy, self._greedy, self._data = policy, greedy, data
        self._is_trained = hasattr(policy, "act")
        own = getattr(policy, "policy", policy).spec if self._is_trained else data.spec
        observation, action = (
            pack(x, map(as_served, leaves(x))) for x in (own.observation, own.action)
        )
        self.spec = PolicySpec(observation, action, own.action_mask, getattr(own, "state", ()))
        self._inputs = inputs_for(data, self.spec)
        self._generator = stream("actions", seed)

    def actions(self, rows: np.ndarray) -> list[np.ndarray]:
        """Returns the leaves of an action for each of these rows of the log's observations."""
        observation, mask = rows_of(self._inputs, rows)
        mask = mask if self.spec.action_mask else None
        if self._is_trained:
            return leaves(self._policy.act(observation, None, mask, self._greedy)[0])
        if self._policy is None:
            return [self._at_random(leaf, mask, len(rows)) for leaf in leaves(self.spec.action)]
        takes_mask = MASK_KEY in inspect.signature(self._policy).parameters
        answers = []
        for row in range(len(rows)):
            extras = {MASK_KEY: None if mask is None else mask[row]} if takes_mask else {}
            answer = self._policy(rows_of(observation, row), **extras)
            answers.append(leaves_like(self.spec.action, answer, "action"))
        pairs = zip(
            named_leaves(self.spec.action, "action"), zip(*answers, strict=True), strict=True
        )
        return [_checked(leaf, values, name) for (name, leaf), values in pairs]

    def chances(self, rows: np.ndarray) -> np.ndarray:
        """Returns its `[rows, actions]` probabilities of the log's choices."""
        ours = {name: place for place, name in enumerate(choice_names(self._data.spec.action))}
        if not (
            isinstance(self.spec.action, ArraySpec) and (theirs := choice_names(self.spec.action))
        ):
            raise ValueError(
                f"The actions in {self._data.name} are categories, and the policy's are "
                f"{self.spec.action}. If they are quantities, name their column in `numeric`."
            )
        observation, mask = rows_of(self._inputs, rows)
        mask = mask if self.spec.action_mask else None
        chances = np.zeros((len(rows), len(ours) + 1))  # The last is for all that the log lacks.
        if self._policy is None:
            offered = np.ones((len(rows), len(ours))) if mask is None else mask
            return offered / offered.sum(1, keepdims=True)
        if self._greedy or not self._is_trained:
            (action,) = self.actions(rows)
            chances[np.arange(len(rows)), [ours.get(str(x), -1) for x in action.tolist()]] = 1
        else:
            info = self._policy.act_with_info(observation, None, mask)[2]
            chances[:, [ours.get(name, -1) for name in theirs]] = info[PROBABILITIES]
        return chances[:, :-1]

    def _at_random(self, spec: ArraySpec, mask: Nest, count: int) -> np.ndarray:
        shape = (count, *spec.shape)
        if names := choice_names(spec):
            scores = self._generator.random((count, len(names)))
            places = (scores if mask is None else scores * mask).argmax(1)
            return (
                np.array(spec.categories, spec.dtype)[places]
                if spec.categories
                else places + spec.minimum
            )
        if choice_counts(spec).size:
            return self._generator.integers(spec.minimum, spec.maximum, shape, endpoint=True)
        return self._generator.uniform(spec.minimum, spec.maximum, shape)


def _checked(spec: ArraySpec, values: Any, name: str) -> np.ndarray:
    """A function may answer with an id that the log lacks."""
    try:
        return cast_batch(ArraySpec(spec.shape, spec.dtype), as_values(spec, values, name), name)
    except ValueError as error:
        raise ValueError(f"The policy's function has returned no action: {error}") from None
