"""A policy's side of an export: its serving functions, and what training has noted for them."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.core.randomness import derive, make_seed
from agents_tk.core.tensors import map_nest
from agents_tk.core.types import Nest, PolicyStep, Seed, Tensor, TimeStep
from agents_tk.maths.distributions import MASKED_LOGIT
from agents_tk.networks.stored import completed
from agents_tk.policies import categories
from agents_tk.policies.base import Policy, zeros
from exporters.formats.specs import ArraySpec, named_leaves
from exporters.formats.statistics import MOST_KEPT, Reservoir, as_columns
from exporters.formats.wrapper_stack import OBSERVATION, Affine, WrapperStack
from exporters.runtime.acting import Actor
from exporters.runtime.info import Info
from exporters.runtime.interface import input_specs
from exporters.runtime.live_acting import live_actor
from exporters.runtime.signatures import Served, keeps_up
from exporters.saving.samples import ObservationSample

_NOTES = "notes"
# A subclass that overrides one of these may draw its actions otherwise than `explain` says.
_CHOOSING = "call", "choose", "noise", "action", "to_env"

Workings = dict[str, Nest]


@dataclasses.dataclass(frozen=True, eq=False)
class Anchor:
    """Marks a policy that has been cloned or distilled.

    Attributes:
        start: The agent's env steps when it went on with RL, or None if it has yet to.
        weights: The policy's weights at that time, until they are no longer needed.
    """

    start: int | None = None
    weights: Sequence[np.ndarray] = ()


class ExportablePolicy(Policy):
    """What `exporters` takes. Every agent's policy is one.

    Attributes:
        anchor: None, unless it has learnt from demonstrations or teachers.
        seen: A few observations from training, for an export to be checked on.
        reservoir: More of them, in brief, for the statistics that an export holds.
        wrappers: Those of the env that it was last trained in, or else was made for.
        value_scale: Returns the unit and the offset that bring a value to the env's rewards. An
            agent that scales rewards sets it. One that is not known is NaN.
        has_value_unit: False if its weights have come without their reward statistics.
        state_value: From features to `[B]` values, if the agent has critics outside the policy.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.seen, self.wrappers = ObservationSample(), WrapperStack()
        self.reservoir = Reservoir()
        self.anchor: Anchor | None = None
        self.value_scale: Callable[[], tuple[Tensor, Tensor]] = lambda: (1.0, 0.0)
        self.has_value_unit = True
        self.state_value: Callable[[Nest], Tensor] | None = None

    def serve(
        self, observation: Nest, state: Nest, action_mask: Nest, seed: Seed | None
    ) -> tuple[Nest, Nest]:
        """Acts for `exporters`, whose clients clear the state themselves."""
        return self.serve_with_scores(observation, state, action_mask, seed)[:2]

    def serve_with_scores(
        self, observation: Nest, state: Nest, action_mask: Nest, seed: Seed | None
    ) -> Served:
        """Also returns the floats that the action is chosen by, and what `explain` works from."""
        step = self._served_step(observation, action_mask)
        noise = None if seed is None else self.noise(tf.size(step.first), seed)
        workings: Nest = ()
        if keeps_up(self, "explain", _CHOOSING):
            chosen, workings = self.work_out(step, state, noise)
        else:
            chosen = self.call(step, state, noise)
        action = map_nest(categories.from_places, self.spec.action, self.to_env(chosen.action))
        return Served(action, chosen.state, list(chosen.scores), workings)

    def work_out(
        self, step: TimeStep, state: Nest, noise: Tensor | None
    ) -> tuple[PolicyStep, Workings]:
        """Is `call`, and also keeps its `features`, `scores`, `action_mask` and `action`."""
        chosen, features = self._step(step, state, noise)
        workings = {"features": features, "scores": chosen.scores[0], "action": chosen.action}
        return chosen, workings | {"action_mask": step.action_mask}

    def explain(self, workings: Workings, wrappers: Affine | None = None) -> Info:
        """Returns the info of an action as if it had been drawn, with values as they are learnt.

        Args:
            workings: What `work_out` has kept.
            wrappers: What an export does to a continuous action after `to_env`.
        """
        raise NotImplementedError

    def serve_logits(self, observation: Nest, state: Nest, action_mask: Nest) -> Tensor | None:
        """Returns the `[B, N]` logits that an action of one choice is drawn from, or else None."""
        action = self.spec.action
        is_one_index = isinstance(action, ArraySpec) and not (action.shape or action.categories)
        if not is_one_index or self.action_layout.continuous_size:
            return None
        features, _ = self.features(self._served_step(observation, action_mask), state)
        logits = self._sampling_logits(features, action_mask)
        return tf.where(action_mask, logits, MASKED_LOGIT) if tf.is_tensor(action_mask) else logits

    @property
    def is_untrained(self) -> bool:
        """Cloning and distilling take none of an agent's own steps, but leave statistics."""
        return not (self.normalizer.count.numpy() or self.seen.rows)

    def keep_sample(
        self, observation: Nest, action_mask: Nest, is_real: Tensor, steps: int | None = None
    ) -> None:
        """Adds some real steps to `seen` and `reservoir`.

        `is_real` has their leading axes. They stand for that many `steps`, or else for themselves.
        """
        places = np.argwhere(is_real)
        order = np.random.default_rng(self.reservoir.steps).permutation(len(places))
        rows = tuple(places[order[:MOST_KEPT]].T)
        seen = self.without_hidden(self.env_spec.observation)
        leaves = input_specs(dataclasses.replace(self.spec, observation=seen, state=()))
        inputs = tf.nest.flatten((self.without_hidden(observation), action_mask))
        pairs = zip(leaves, inputs, strict=True)
        arrays = {name: np.asarray(x)[rows].astype(leaf.dtype) for (name, leaf), x in pairs}
        self.seen.add(arrays)
        paths = [path for path, _ in named_leaves(self.spec.observation, OBSERVATION)]
        # Now, since a normalising wrapper's statistics will have moved on by the export.
        bare = map(self.wrappers.bare_observation, arrays.values())
        columns = dict(zip(paths, map(as_columns, bare), strict=False))
        self.reservoir.add(columns, len(places) if steps is None else steps)

    def set_weights(self, weights: list[Any]) -> None:
        """Also takes a list from format 1."""
        super().set_weights(completed(self, weights))

    def save_own_variables(self, store: Any) -> None:
        """What training has noted belongs with the weights, in every kind of file."""
        super().save_own_variables(store)
        notes: dict[str, Any] = {"wrappers": self.wrappers.to_json(), "seen": list(self.seen.rows)}
        notes["has_value_unit"] = self.has_value_unit
        notes["reservoir"] = self.reservoir.steps, list(self.reservoir.columns)
        for index, columns in enumerate(self.reservoir.columns.values()):
            store[f"{_NOTES}_reservoir_{index}"] = columns
        if self.anchor:
            notes["anchor"] = self.anchor.start, len(self.anchor.weights)
            for index, weight in enumerate(self.anchor.weights):
                store[f"{_NOTES}_anchor_{index}"] = weight
        store[_NOTES] = np.frombuffer(json.dumps(notes).encode(), np.uint8)
        for index, rows in enumerate(self.seen.rows.values()):
            store[f"{_NOTES}_{index}"] = rows

    def load_own_variables(self, store: Any) -> None:
        """Undoes `save_own_variables`. A file of the first format has weights alone."""
        keys = list(store.keys())
        super().load_own_variables({k: store[k] for k in keys if not k.startswith(_NOTES)})
        self.anchor, self.has_value_unit = None, True
        if _NOTES in keys:
            notes = json.loads(np.asarray(store[_NOTES]).tobytes())
            self.wrappers = WrapperStack.from_json(notes["wrappers"])
            self.has_value_unit = notes.get("has_value_unit", True)
            self.seen.rows = {
                name: np.array(store[f"{_NOTES}_{i}"]) for i, name in enumerate(notes["seen"])
            }
            self.reservoir.steps, paths = notes.get("reservoir", (0, []))
            self.reservoir.columns = {
                path: np.array(store[f"{_NOTES}_reservoir_{i}"]) for i, path in enumerate(paths)
            }
            if "anchor" in notes:
                start, count = notes["anchor"]
                weights = [np.array(store[f"{_NOTES}_anchor_{i}"]) for i in range(count)]
                self.anchor = Anchor(start, weights)

    def _sampling_logits(self, features: Nest, action_mask: Nest) -> Tensor:
        """Returns the logits of `choose` with noise. Those of illegal choices do not matter."""
        return self.scores(features)

    def _served_step(self, observation: Nest, action_mask: Nest) -> TimeStep:
        batch_size = tf.shape(tf.nest.flatten(observation)[0])[0]
        observation = map_nest(categories.as_places, self.spec.observation, observation)
        if self.hidden_keys:
            unused = {key: self.env_spec.observation[key] for key in self.hidden_keys}
            observation = {**observation, **zeros(unused, batch_size)}
        return TimeStep(observation, action_mask, tf.zeros((batch_size,), tf.bool))


def seeded_actor(policy: Any, seed: int) -> Actor:
    """Returns what acts on NumPy values. Unlike an export, it draws from this seed."""
    draws = tf.Variable(np.int64(0), trainable=False)
    return live_actor(policy, lambda: derive(make_seed(seed, 2), draws.assign_add(1)))
