"""Predicting an observation and its mask from a world model's state."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from agents_tk.core.specs import EnvSpec, choice_counts
from agents_tk.core.tensors import flatten_rows
from agents_tk.core.types import Nest, Tensor
from agents_tk.maths.distributions import Categorical
from agents_tk.networks.encoder import holds_pixels, scale_pixels
from agents_tk.networks.layer_maker import LayerMaker
from agents_tk.settings.shared import AgentSettings
from agents_tk.world_models.scales import symexp, symlog
from exporters.formats.specs import ArraySpec

MOST_OUTPUTS = 16_384


class Decoder(keras.layers.Layer):
    """One perceptron gives logits for categories and the mask, pixels, and the rest in symlog.

    Observations come and go as the policy's normaliser gives them.
    """

    def __init__(
        self, spec: EnvSpec, settings: AgentSettings, maker: LayerMaker, **kwargs: Any
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.spec, self._image_layout = spec, settings.image_layout
        self._sizes = [
            int(choice_counts(leaf).sum()) if leaf.categorical else math.prod(leaf.shape)
            for leaf in tf.nest.flatten((spec.observation, spec.action_mask))
        ]
        if (size := sum(self._sizes)) > MOST_OUTPUTS:
            raise ValueError(
                f"The observation has {size:,} values and categories, and a world model decodes "
                f"at most {MOST_OUTPUTS:,}. Shrink the images, or use another agent."
            )
        hidden = settings.hidden_units, settings.activation
        self.network = maker.perceptron(*hidden, size, 0.1, "network")

    def build(self, features_shape: Any) -> None:
        self.network.build(features_shape)

    def call(self, features: Tensor) -> list[Tensor]:
        return tf.split(tf.cast(self.network(features), tf.float32), self._sizes, axis=1)

    def errors(self, features: Tensor, observation: Nest, action_mask: Nest) -> Tensor:
        """Returns each row's summed squared errors and cross-entropies."""
        outputs, terms = self(features), []
        leaves = map(tf.nest.flatten, (self.spec.observation, observation))
        for output, leaf, value in zip(outputs, *leaves, strict=False):
            if leaf.categorical:
                chosen = flatten_rows(tf.cast(value - leaf.minimum, tf.int32))
                terms.append(-Categorical.from_flat(output, choice_counts(leaf)).log_prob(chosen))
            else:
                scaled = self._scaled(leaf, tf.cast(value, tf.float32))
                terms.append(tf.reduce_sum(tf.square(output - flatten_rows(scaled)), 1))
        if self.spec.action_mask:
            flags = tf.cast(action_mask, tf.float32)
            terms.append(tf.reduce_sum(tf.nn.softplus(outputs[-1]) - flags * outputs[-1], 1))
        return tf.add_n(terms)

    def action_mask(self, features: Tensor) -> Nest:
        """Returns the likelier answer for each choice, or `()` if the env has no masks."""
        return self(features)[-1] > 0 if self.spec.action_mask else ()

    def observation(self, features: Tensor) -> Nest:
        """Returns the likeliest category of each element, and float32 for all others."""
        leaves = []
        for output, leaf in zip(
            self(features), tf.nest.flatten(self.spec.observation), strict=False
        ):
            shape = (-1, *leaf.shape)
            if leaf.categorical:
                chosen = Categorical.from_flat(output, choice_counts(leaf)).mode()
                leaves.append(tf.cast(tf.reshape(chosen, shape), leaf.dtype) + leaf.minimum)
            elif holds_pixels(leaf, self._image_layout):
                low, high = leaf.minimum.astype(np.float32), leaf.maximum.astype(np.float32)
                shares = tf.clip_by_value(tf.reshape(output, shape), 0, 1)
                leaves.append(low + shares * (high - low))
            else:
                leaves.append(symexp(tf.reshape(output, shape)))
        return tf.nest.pack_sequence_as(self.spec.observation, leaves)

    def _scaled(self, leaf: ArraySpec, value: Tensor) -> Tensor:
        is_picture = holds_pixels(leaf, self._image_layout)
        return scale_pixels(leaf, value) if is_picture else symlog(value)
