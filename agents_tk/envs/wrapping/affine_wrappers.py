"""Recognising Gymnasium's wrappers that normalise, rescale or clip."""

import contextlib
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.vector import VectorEnv

from agents_tk.core.specs import EnvSpec
from exporters.formats.wrapper_stack import ACTION, OBSERVATION, Affine, Moments, Wrapper

# By exact class, since a subclass may do anything.
NORMALIZERS = wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation
_TRANSFORMS = {
    wrappers.TransformObservation: OBSERVATION,
    wrappers.vector.TransformObservation: OBSERVATION,
    wrappers.TransformAction: ACTION,
    wrappers.vector.TransformAction: ACTION,
}
_VECTORIZERS = (
    wrappers.vector.VectorizeTransformObservation,
    wrappers.vector.VectorizeTransformAction,
)
_NAMES_IN_A_CLIP = {"np", "numpy", "clip", "astype", "float32", "float64"}


def space_of(env: Any, part: str) -> spaces.Space:
    """Returns one env's observation space, or its action space."""
    return getattr(env, f"{'single_' * isinstance(env, VectorEnv)}{part}_space")


def single_form(layer: Any) -> Any:
    """Returns the wrapper that a vector wrapper applies to each env, or else the layer itself."""
    is_gymnasiums = type(layer).__module__.startswith("gymnasium.")
    return layer.wrapper if is_gymnasiums and isinstance(layer, _VECTORIZERS) else layer


def recognize(layer: Any) -> Wrapper | None:
    """Describes a wrapper, if it is affine."""
    layer = single_form(layer)
    kind = type(layer)
    is_action = kind in (wrappers.ClipAction, wrappers.RescaleAction)
    part = _TRANSFORMS.get(kind, ACTION if is_action else OBSERVATION)
    inner, outer = space_of(layer.env, part), space_of(layer, part)
    are_boxes = isinstance(inner, spaces.Box) and isinstance(outer, spaces.Box)
    if not are_boxes or inner.shape != outer.shape or np.dtype(outer.dtype).kind != "f":
        return None
    assert isinstance(inner, spaces.Box)
    if part == ACTION and np.dtype(inner.dtype).kind != "f":
        return None
    leaf, affine = getattr(EnvSpec.from_spaces(inner, inner), part), None
    if kind in NORMALIZERS:
        found = Wrapper(kind.__name__, part, leaf, epsilon=float(layer.epsilon))
        return found if layer.update_running_mean else found.with_moments(moments_of(layer.obs_rms))
    if kind is wrappers.ClipAction:
        affine = Affine(low=inner.low, high=inner.high)
    elif kind is wrappers.DtypeObservation:
        affine = Affine()
    elif kind in (wrappers.RescaleAction, wrappers.RescaleObservation):
        zero, one = (layer.func(np.full(inner.shape, x, np.float64)) for x in (0, 1))
        affine = Affine(scale=one - zero, offset=zero)
    elif kind in _TRANSFORMS:
        affine = _as_clip(layer.func, inner.shape, isinstance(layer, VectorEnv))
    return Wrapper(kind.__name__, part, leaf, affine) if affine else None


def moments_of(statistics: Any) -> Moments:
    """Returns a copy of a normalising wrapper's `obs_rms`."""
    mean, variance = (np.array(x, np.float64) for x in (statistics.mean, statistics.var))
    return Moments(mean, variance, float(statistics.count))


def _as_clip(
    function: Callable[..., Any], shape: tuple[int, ...], is_vector: bool
) -> Affine | None:
    """Gymnasium has no wrapper that clips observations, so users write `np.clip` in a lambda."""
    # Only such a function is tried out, since any other might keep statistics or draw numbers.
    if not (isinstance(function, types.FunctionType) and "clip" in function.__code__.co_names):
        return None
    names = set(function.__code__.co_names) - _NAMES_IN_A_CLIP
    values = [function.__globals__.get(name) for name in names]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    if not all(x is np or isinstance(x, int | float | np.number | np.ndarray) for x in values):
        return None
    shape = (1, *shape) if is_vector else shape
    with contextlib.suppress(ArithmeticError, TypeError, ValueError), np.errstate(all="ignore"):
        low, high = (np.asarray(function(np.full(shape, x)), float) for x in (-np.inf, np.inf))
        generator = np.random.default_rng(0)
        trials = [generator.normal(0, 10.0**power, shape) for power in np.arange(-3, 6, 0.25)]
        if low.shape == shape and all(np.allclose(function(x), x.clip(low, high)) for x in trials):
            return Affine(low=low[0], high=high[0]) if is_vector else Affine(low=low, high=high)
    return None
