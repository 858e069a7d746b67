"""Layers that make a network's features depend on something else."""

from typing import Any

import keras
from keras import ops

from agents_tk.core.deferred import KERAS_PACKAGE
from agents_tk.core.rules import COUNT
from agents_tk.core.types import Tensor

_register = keras.saving.register_keras_serializable(KERAS_PACKAGE)


@_register
class FiLM(keras.layers.Layer):
    """`layer(features, condition)` scales and shifts each channel (Perez et al. 2018).

    `features` is `[B, ..., F]`, and `condition` is `[B, C]`. At first it changes nothing.
    """

    def build(self, features_shape: Any, condition_shape: Any) -> None:
        self.dense = keras.layers.Dense(2 * features_shape[-1], kernel_initializer="zeros")
        self.dense.build(condition_shape)

    def call(self, features: Tensor, condition: Tensor) -> Tensor:
        both = self.dense(condition)[(slice(None), *[None] * (len(features.shape) - 2))]
        scale, shift = ops.split(both, 2, axis=-1)
        return features * (1 + scale) + shift


@_register
class StrategyConditioning(keras.layers.Layer):
    """`layer(features, strategy)` embeds a strategy vector z, and applies it through `FiLM`.

    A z of zeros stands for no strategy, and leaves the features as they are.
    """

    raw_arguments = ("strategy",)  # Standardised, a z of zeros would no longer be one.

    def __init__(self, units: int = 64, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = COUNT.check("units", units)
        self.embedding, self.film = keras.layers.Dense(self.units, "relu"), FiLM()

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"units": self.units}

    def build(self, features_shape: Any, strategy_shape: Any) -> None:
        self.embedding.build(strategy_shape)
        self.film.build(features_shape, (strategy_shape[0], self.units))

    def call(self, features: Tensor, strategy: Tensor) -> Tensor:
        is_given = ops.any(strategy != 0, axis=1)[(..., *[None] * (len(features.shape) - 1))]
        return ops.where(is_given, self.film(features, self.embedding(strategy)), features)
