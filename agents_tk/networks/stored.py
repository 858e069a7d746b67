"""Opening what earlier releases have stored, whose networks had fewer weights and checks."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from exporters.runtime.internals import all_layers

_IS_LOADING = contextvars.ContextVar("is_loading", default=False)


class AddedWeights(keras.layers.Layer):
    """Weights that format 1 lacks. They load from it as zeros, which must mean "as it was then"."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(dtype="float32", autocast=False, **kwargs)
        self.built = True

    def add_state(self, name: str, first: float | np.ndarray = 0.0) -> Any:
        """Makes one such weight, which is not trained."""
        start = keras.initializers.Constant(first)
        return self.add_weight(np.shape(first), start, trainable=False, name=name)

    def load_own_variables(self, store: Any) -> None:
        zeros = {str(index): zeros_like(weight) for index, weight in enumerate(self.weights)}
        super().load_own_variables(store if len(store.keys()) else zeros)


def zeros_like(weight: keras.Variable) -> np.ndarray:
    """Returns the value that an added weight has in format 1."""
    return np.zeros(weight.shape, weight.dtype)


def completed(
    model: keras.Layer, stored: Sequence[Any], fill: Callable[[keras.Variable], Any] = zeros_like
) -> list[Any]:
    """Takes an entry for each weight. If they are format 1's, it adds those that it lacked."""
    added = {id(w) for x in all_layers(model) if isinstance(x, AddedWeights) for w in x.weights}
    if len(stored) != len(model.weights) - len(added):
        return list(stored)
    entries = iter(stored)
    return [fill(weight) if id(weight) in added else next(entries) for weight in model.weights]


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Marks the making of an agent from its config, which must open even if it is ill-built."""
    token = _IS_LOADING.set(True)
    try:
        yield
    finally:
        _IS_LOADING.reset(token)


def is_loading() -> bool:
    """Whether this is inside `loading`."""
    return _IS_LOADING.get()
