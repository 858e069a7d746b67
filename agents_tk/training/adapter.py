"""Fitting a policy and a wrapped env to each other, so that each wrapper is applied once."""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from agents_tk.core.specs import without_keys
from agents_tk.core.types import Nest
from agents_tk.envs.batches.batch import EnvBatch
from agents_tk.envs.source import EnvSource
from agents_tk.policies.actor_critic import keys_to_hide
from agents_tk.policies.base import Policy
from exporters.formats.arrays import as_observed
from exporters.formats.specs import ArraySpec
from exporters.formats.wrapper_stack import ACTION, OBSERVATION, Wrapper, WrapperStack
from exporters.saving.folding import wrappers_of


class PolicyAdapter:
    """A policy that plays an env as it was given, with or without training's affine wrappers.

    For an agent it applies those that the env lacks. For an export, which applies them all, it
    undoes those that the env has. The env keeps them, since others may depend on what they give.

    Args:
        policy: An agent, or anything else with `spec` and `act`.
        source: The env.
        wrappers: Those that an agent will have been trained under. None: its present ones.

    Attributes:
        spec: What `act` takes and returns.
    """

    def __init__(
        self, policy: Any, source: EnvSource, wrappers: WrapperStack | None = None
    ) -> None:
        self._policy, self.spec = policy, policy.spec
        self._is_agent = isinstance(getattr(policy, "policy", None), Policy)
        trained = wrappers or self._trained()
        served = () if trained.wrappers else getattr(policy, "folded_wrappers", ())
        if served and (shared := source.wrappers.affine_among(served)):
            raise ValueError(
                f"The served policy applies {', '.join(shared)} itself. Give the env without that."
            )
        needed = [x.name for x in trained.expected() if x.moments]
        if len(source.wrappers.moments()) < len(needed):
            raise ValueError(
                f"The policy expects {needed[0]} inside its other wrappers, and this env lacks it. "
                "Give an env with the wrappers of training."
            )
        self._spans: dict[str, slice] = {}
        for part in (OBSERVATION, ACTION):
            if folded := trained.folded(part):
                count = _count_present(trained, source.wrappers, part)
                span = slice(count, None) if self._is_agent else slice(count)
                if folded[span]:
                    self._spans[part] = span
                    theirs, ours = getattr(source.spec, part), getattr(policy.spec, part)
                    if getattr(theirs, "shape", None) == ours.shape:
                        self.spec = dataclasses.replace(self.spec, **{part: theirs})
        self._between: dict[str, list[Wrapper]] = {}
        # An exported policy does not take what only its critic saw.
        self._hidden = keys_to_hide(self.spec, source.spec, exact=False)

    def playing(self, envs: EnvBatch) -> contextlib.AbstractContextManager[None]:
        """Holds the envs' normalisers at training's statistics. Call `act` inside it."""
        trained = self._trained()
        self._between = {part: trained.folded(part)[span] for part, span in self._spans.items()}
        return envs.normalizers.frozen(trained) if envs.normalizers else contextlib.nullcontext()

    def act(
        self, observation: Nest, state: Nest, action_mask: Nest, greedy: bool
    ) -> tuple[Nest, Nest]:
        """Takes and gives batches of the env's values."""
        action, state = self._policy.act(
            self._shown(observation), state=state, action_mask=action_mask, greedy=greedy
        )
        if wrappers := self._between.get(ACTION):
            leaf, order = self.spec.action, wrappers[::-1] if self._is_agent else wrappers
            action = self._through(order, action, leaf).clip(leaf.minimum, leaf.maximum)
        return action, state

    def values(self, observation: Nest, state: Nest, action_mask: Nest) -> np.ndarray | None:
        """Returns what the policy expects from each row, if it can tell."""
        try:
            return self._policy.act_with_info(self._shown(observation), state, action_mask)[2][
                "value"
            ]
        except (AttributeError, KeyError, ValueError):  # A function, or an earlier export.
            return None

    def _shown(self, observation: Nest) -> Nest:
        observation = without_keys(observation, self._hidden)
        if not (wrappers := self._between.get(OBSERVATION)):
            return observation
        order = wrappers if self._is_agent else wrappers[::-1]
        return self._through(order, observation, as_observed(self._policy.spec.observation))

    def _trained(self) -> WrapperStack:
        holder = self._policy.policy if self._is_agent else self._policy
        return wrappers_of(holder)

    def _through(self, wrappers: list[Wrapper], x: np.ndarray, spec: ArraySpec) -> np.ndarray:
        for affine in filter(None, (wrapper.affine for wrapper in wrappers)):
            x = (affine.apply if self._is_agent else affine.undo)(x.astype(float))
        return spec.nearest(x)


def _count_present(trained: WrapperStack, found: WrapperStack, part: str) -> int:
    """Returns how many of the folded wrappers an env has. It may lack only the outermost."""
    folded = [x.name for x in trained.folded(part)]
    present = [x.name for x in found.wrappers if x.part == part and x.inner and x.name in folded]
    for wrapper in trained.expected():
        if wrapper.part == part and wrapper.inner and wrapper.name in present:
            present.remove(wrapper.name)
    if present != folded[: len(present)]:
        raise ValueError(
            f"The policy was trained under {', '.join(folded)}, and this env has "
            f"{', '.join(present)}. Give an env with all of those wrappers, or with none."
        )
    return len(present)
