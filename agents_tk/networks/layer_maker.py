"""Seeded layers, so that an agent's seed fixes its first weights without any global state."""

import math
from collections.abc import Sequence

import keras
import numpy as np


class LayerMaker:
    """Makes layers with orthogonal kernels, each from the next seed of one stream."""

    def __init__(self, seed: int) -> None:
        self._generator = np.random.default_rng(seed)

    def orthogonal(self, gain: float = math.sqrt(2)) -> keras.initializers.Initializer:
        """Returns a newly seeded initializer."""
        return keras.initializers.Orthogonal(gain, seed=int(self._generator.integers(2**31 - 1)))

    def dense(self, units: int, activation: str) -> keras.layers.Dense:
        """Returns a hidden layer."""
        return keras.layers.Dense(units, activation, kernel_initializer=self.orthogonal())

    def perceptron(
        self, hidden_units: Sequence[int], activation: str, outputs: int, gain: float, name: str
    ) -> keras.Sequential:
        """Returns hidden layers, then a linear output whose kernel is scaled by `gain`."""
        layers = [self.dense(units, activation) for units in hidden_units]
        output = keras.layers.Dense(outputs, kernel_initializer=self.orthogonal(gain))
        return keras.Sequential([*layers, output], name=name)
