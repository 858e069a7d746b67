"""A recurrent core with explicit state."""

from typing import Any

import keras
import tensorflow as tf

from agents_tk.core.types import Tensor
from agents_tk.networks.layer_maker import LayerMaker

State = dict[str, Tensor]


class Memory(keras.layers.Layer):
    """One step of a GRU or an LSTM.

    It uses cells: the `GRU` and `LSTM` layers pick cuDNN on a GPU, which neither XLA nor a CPU
    server can run.
    """

    def __init__(self, kind: str, units: int, maker: LayerMaker, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.units = units
        self.state_names = ("hidden", "cell") if kind == "lstm" else ("hidden",)
        cell_class = keras.layers.LSTMCell if kind == "lstm" else keras.layers.GRUCell
        self.cell = cell_class(
            units,
            kernel_initializer=maker.orthogonal(1.0),
            recurrent_initializer=maker.orthogonal(1.0),
        )

    def build(self, features_shape: Any) -> None:
        self.cell.build(features_shape)

    def call(self, features: Tensor, state: State) -> tuple[Tensor, State]:
        output, parts = self.cell(features, [state[name] for name in self.state_names])
        parts = [tf.cast(part, tf.float32) for part in parts]
        return tf.cast(output, tf.float32), dict(zip(self.state_names, parts, strict=True))
