"""A policy with its env's affine wrappers built in, so that it acts on the bare env."""

import dataclasses
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from exporters.formats.specs import ArraySpec, Nest
from exporters.formats.wrapper_stack import ACTION, OBSERVATION, Affine, WrapperStack
from exporters.runtime import info
from exporters.runtime.signatures import Served, serve_with_scores
from exporters.saving.samples import ObservationSample

# In standard deviations. An input whose float32 steps are coarser has lost what it measures.
_COARSEST_STEP = 0.05


def wrappers_of(policy: Any) -> WrapperStack:
    """Returns the wrappers that a policy was trained under. One written by hand has none."""
    wrappers = getattr(policy, "wrappers", None)
    if not isinstance(wrappers, WrapperStack):
        return WrapperStack()
    # One that has learnt nothing owes nothing to a wrapper that has not been seen at work.
    return wrappers.watched() if getattr(policy, "is_untrained", False) else wrappers


def served_spec(spec: Any, wrappers: WrapperStack) -> Any:
    """Returns a policy's spec, as it is with these wrappers folded in."""
    inner = {part: x[0].inner for part in (OBSERVATION, ACTION) if (x := wrappers.folded(part))}
    return dataclasses.replace(spec, **inner)


class Folded:
    """An exportable policy. Its statistics are variables, which `refresh` brings up to date."""

    def __init__(self, policy: Any) -> None:
        self._policy, self._stack = policy, wrappers_of(policy)
        self.spec = served_spec(policy.spec, self._stack)
        self._inwards = [x.affine for x in reversed(self._stack.folded(ACTION)) if x.affine]
        self._outwards = [
            x.affine
            if x.epsilon is None
            else Affine(*(tf.Variable(tf.zeros(self.spec.observation.shape), False) for _ in "cs"))
            for x in self._stack.folded(OBSERVATION)
        ]
        # Of values. The statistics that they come from stay out of the export.
        self.unit_and_offset = tf.Variable([1.0, 0.0], False, name="value_scale")
        self.refresh()

    @property
    def seen(self) -> ObservationSample:
        """The policy's sample, as the bare env would have shown it."""
        sample = getattr(self._policy, "seen", ObservationSample())
        if not (self._outwards and sample.rows):
            return sample
        rows = self._stack.bare_observation(sample.rows[OBSERVATION])
        return ObservationSample({**sample.rows, OBSERVATION: rows})

    def refresh(self) -> None:
        """Takes up the present statistics. Raises if the wrappers are others by now."""
        stack = wrappers_of(self._policy)
        outlines = [(x.after_training().to_json(), len(x.folded())) for x in (stack, self._stack)]
        if outlines[0] != outlines[1]:
            raise ValueError(
                "The policy has been trained under other wrappers since this saver was made. "
                "Make a new `PolicySaver`, after `fit` has run."
            )
        self._stack = stack
        for wrapper, step in zip(stack.folded(OBSERVATION), self._outwards, strict=True):
            if wrapper.epsilon is not None and wrapper.affine and step:
                step.center.assign(np.float32(wrapper.affine.center))
                step.scale.assign(np.float32(wrapper.affine.scale))
        self.unit_and_offset.assign([float(x) for x in info.value_scale(self._policy)])

    def require_resolution(self) -> None:
        """Raises if float32, which an export takes, would blur what a wrapper normalises."""
        for wrapper in self._stack.folded(OBSERVATION)[:1]:
            if wrapper.moments and wrapper.affine:
                mean = np.float32(wrapper.moments.mean)
                steps = np.spacing(np.abs(mean)) * wrapper.affine.scale
                # An element that has never changed has nothing to lose.
                if ((steps > _COARSEST_STEP) & np.greater(wrapper.moments.variance, 0)).any():
                    raise ValueError(
                        f"An observation near {mean.flat[steps.argmax()]:g} varies too little for "
                        f"float32, so {wrapper.name} cannot be exported. Have the env subtract a "
                        "fixed number from it."
                    )

    def serve(
        self, observation: Nest, state: Nest, action_mask: Nest, seed: tf.Tensor | None
    ) -> tuple[Nest, Nest]:
        """Acts on the bare env's observations, with its actions."""
        return self.serve_with_scores(observation, state, action_mask, seed)[:2]

    def serve_with_scores(self, observation: Nest, *rest: Any) -> Served:
        """Also returns the policy's scores and workings."""
        served = serve_with_scores(self._policy, self._wrapped(observation), *rest)
        if self._inwards:
            leaf: ArraySpec = self.spec.action
            # Rounding must not take an action past its bound.
            bounds = Affine(low=_inside(leaf.minimum, np.inf), high=_inside(leaf.maximum, -np.inf))
            action = tf.cast(_apply([*self._inwards, bounds], served.action), leaf.dtype)
            return served._replace(action=action)
        return served

    def explain(self, workings: dict[str, Any]) -> dict[str, tf.Tensor]:
        """Returns the policy's info, in which a chance is that of the bare env's action."""
        if not hasattr(self._policy, "explain"):
            return workings
        if not self._inwards:
            return self._policy.explain(workings)
        bounds = Affine(low=self.spec.action.minimum, high=self.spec.action.maximum)
        wrappers = functools.reduce(Affine.then, [*self._inwards, bounds])
        return self._policy.explain(workings, wrappers)

    def value_scale(self) -> list[tf.Tensor]:
        """Returns the policy's, as of the last `refresh`."""
        return tf.unstack(self.unit_and_offset)

    def serve_logits(self, observation: Nest, *rest: Any) -> tf.Tensor | None:
        """Returns the policy's logits, if it has any."""
        find = getattr(self._policy, "serve_logits", None)
        return find(self._wrapped(observation), *rest) if find else None

    def _wrapped(self, observation: Nest) -> Nest:
        return _apply(self._outwards, observation) if self._outwards else observation


def _apply(steps: list[Any], x: tf.Tensor) -> tf.Tensor:
    x, nothing = tf.cast(x, tf.float32), Affine()
    operations = tf.subtract, tf.multiply, tf.add, tf.maximum, tf.minimum
    for step in steps:
        for operation, (name, value) in zip(operations, vars(step).items(), strict=True):
            if isinstance(value, tf.Variable):
                x = operation(x, value)
            elif np.any(np.not_equal(value, getattr(nothing, name))):
                x = operation(x, np.asarray(value, np.float32))
    return x


def _inside(bound: np.ndarray, towards: float) -> np.ndarray:
    """Returns the nearest float32 that is not outside a bound."""
    with np.errstate(over="ignore"):
        near = bound.astype(np.float32)
    is_outside = near < bound if towards > 0 else near > bound
    return np.where(is_outside, np.nextafter(near, np.float32(towards)), near)
