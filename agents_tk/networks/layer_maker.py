"""Seeded layers, so that an agent's seed fixes its first weights without any global state."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from agents_tk.networks.dense import Dense, LayerNormalization


class LayerMaker:
    """Makes layers with orthogonal kernels, each from the next seed of one stream.

    With `layer_normalization`, each hidden layer is normalised before its activation.
    """

    def __init__(
        self, seed: int | np.random.Generator | None, layer_normalization: bool = False
    ) -> None:
        self._layer_normalization = layer_normalization
        self._generator = np.random.default_rng(seed)

    def normalizing(self) -> "LayerMaker":
        """Returns one with `layer_normalization`, whose seeds come from the same stream."""
        return LayerMaker(self._generator, layer_normalization=True)

    def orthogonal(self, gain: float = math.sqrt(2)) -> keras.initializers.Initializer:
        """Returns a newly seeded initializer."""
        return keras.initializers.Orthogonal(gain, seed=self.next_seed())

    def hidden(self, kind: type[keras.Layer], activation: str, **options: Any) -> keras.Layer:
        """Returns a hidden layer of any class that has a kernel and an activation."""
        options["kernel_initializer"] = self.orthogonal()
        if not self._layer_normalization:
            return kind(activation=activation, **options)
        normalization = LayerNormalization(epsilon=1e-5)
        return keras.Sequential(
            [kind(**options), normalization, keras.layers.Activation(activation)]
        )

    def dense(self, units: int, activation: str) -> keras.Layer:
        """Returns a fully connected hidden layer."""
        # With no bias, a ReLU is flat at an input of 0, which is where a constant one is scaled to.
        bias = "zeros"
        if activation == "relu":
            bias = keras.initializers.RandomUniform(-0.1, 0.1, seed=self.next_seed())
        return self.hidden(Dense, activation, units=units, bias_initializer=bias)

    def perceptron(
        self, hidden_units: Sequence[int], activation: str, outputs: int, gain: float, name: str
    ) -> keras.Sequential:
        """Returns hidden layers, then a linear output whose kernel is scaled by `gain`."""
        layers = [self.dense(units, activation) for units in hidden_units]
        output = Dense(outputs, kernel_initializer=self.orthogonal(gain))
        return keras.Sequential([*layers, output], name=name)

    def next_seed(self) -> int:
        """Returns a seed for a layer that makes its own."""
        return int(self._generator.integers(2**31 - 1))
