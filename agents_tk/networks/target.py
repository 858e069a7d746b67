"""Slowly moving copies of weights, for bootstrapping from."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from agents_tk.core.types import Tensor


class TargetWeights(keras.layers.Layer):
    """Copies of the weights of some layers, which the same layers can be run with.

    No model is cloned, so any user's layer works, and an encoder is copied like the rest.
    """

    def __init__(self, layers: Sequence[keras.Layer], name: str = "target") -> None:
        super().__init__(autocast=False, name=name)
        weights = [weight for layer in layers for weight in layer.weights]
        originals = [weight for weight in weights if tf.as_dtype(weight.dtype).is_floating]
        self.copies = [
            self.add_weight(weight.shape, "zeros", weight.dtype, trainable=False, name=weight.name)
            for weight in originals
        ]
        # In a closure, or Keras would count and save the originals as this layer's too.
        self._originals = lambda: originals
        self.built = True
        self.follow(1.0)

    def in_use(self) -> keras.StatelessScope:
        """Returns a context in which the layers compute with the copies."""
        return keras.StatelessScope(list(zip(self._originals(), self.copies, strict=True)))

    def follow(self, rate: Tensor) -> None:
        """Moves the copies this share of the way to the originals."""
        for original, copy in zip(self._originals(), self.copies, strict=True):
            moved = copy + tf.cast(rate, copy.dtype) * (original - copy)
            copy.assign(tf.where(tf.equal(rate, 1), original, moved))
