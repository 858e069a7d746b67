"""What may be saved, and what becomes of a save that fails."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator

import keras
import numpy as np
import tensorflow as tf

from agents_tk.networks.inspection import UPDATING_LAYERS
from agents_tk.networks.normalization import ObservationNormalizer
from agents_tk.networks.reward_scaling import RewardScaler
from agents_tk.networks.stored import AddedWeights
from agents_tk.world_models import ReturnScale
from exporters.runtime.internals import all_layers

# On a full disk TensorFlow raises its own errors, and HDF5 may raise a RuntimeError.
WRITE_ERRORS = OSError, tf.errors.OpError, RuntimeError
_STATISTICS = ObservationNormalizer, RewardScaler, AddedWeights, ReturnScale, *UPDATING_LAYERS


class LastSaveError(OSError):
    """Training is over, and its result could not be written."""


class InsideWarmUp(ValueError):
    """Training has made no update, so there is no policy to export."""


def require_finite(model: keras.Layer) -> None:
    """Raises if a weight is NaN, or if one that training changes is infinite."""
    statistics = [w for x in all_layers(model) if isinstance(x, _STATISTICS) for w in x.weights]
    slots = getattr(getattr(model, "optimizer", None), "variables", [])
    learned = set(map(id, [*model.trainable_weights, *statistics, *slots]))
    for weight in (*model.weights, *slots):
        if tf.as_dtype(weight.dtype).is_floating:
            value = np.asarray(weight.numpy())
            # An infinite constant may be a bound.
            if (~np.isfinite(value) if id(weight) in learned else np.isnan(value)).any():
                raise FloatingPointError(
                    f"Training has diverged: '{weight.path}' is not finite, and such weights are "
                    "not saved. Lower the learning rate, and go back to a checkpoint."
                )


@contextlib.contextmanager
def in_mid_run(message: str, *refusals: type[Exception]) -> Iterator[None]:
    """Makes a failure a warning: earlier saves are whole, and a full disk may have room later."""
    try:
        yield
    except (*WRITE_ERRORS, FloatingPointError, *refusals) as error:
        warnings.warn(f"{message}: {error}", stacklevel=3)


@contextlib.contextmanager
def at_the_end(what: str) -> Iterator[None]:
    """Makes any kind of write error a `LastSaveError`."""
    try:
        yield
    except WRITE_ERRORS as error:
        raise LastSaveError(
            f"{what} could not be saved: {error}. Make room there, or save elsewhere."
        ) from error


def try_all(saves: Iterable[Callable[[], object]]) -> None:
    """Calls each, though another has failed, and then raises the first error."""
    errors: list[Exception] = []
    for save in saves:
        try:
            save()
        except Exception as error:  # It is raised below.
            errors.append(error)
    for other in errors[1:]:
        if str(other) != str(errors[0]):
            errors[0].add_note(f"Also: {other}")
    if errors:
        raise errors[0]
