"""What becomes of a save that fails."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator

import tensorflow as tf

# On a full disk TensorFlow raises its own errors, and HDF5 may raise a RuntimeError.
WRITE_ERRORS = OSError, tf.errors.OpError, RuntimeError


class LastSaveError(OSError):
    """Training is over, and its result could not be written."""


class InsideWarmUp(ValueError):
    """Training has made no update, so there is no policy to export."""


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
