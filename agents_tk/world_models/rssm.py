"""The recurrent state-space model."""

from typing import Any

import keras
import tensorflow as tf

from agents_tk.core.deferred import KERAS_PACKAGE
from agents_tk.core.rules import COUNT
from agents_tk.core.tensors import flatten_rows, scan
from agents_tk.core.types import Tensor
from agents_tk.networks.layer_maker import LayerMaker
from agents_tk.world_models.block_gru import BlockGRUCell

# The share of each distribution that is uniform, which bounds every KL.
UNIFORM_SHARE = 0.01


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class RSSM(keras.layers.Layer):
    """A memory of the past, and categorical latents for what each observation adds to it.

    A `hidden` state is `[B, units]`, and zeros at first. Probabilities are
    `[B, latent_classes, latents]`, and a `latent` is that flattened. `noise` has a latent's shape,
    and is uniform between 0 and 1.

    Args:
        units: The size of the memory.
        latents: How many categorical variables there are.
        latent_classes: The classes of each.
        layer_units: The size of every hidden layer.
        blocks: The blocks of the memory's `BlockGRUCell`.
        seed: Fixes the first weights.
    """

    def __init__(
        self,
        units: int = 128,
        latents: int = 16,
        latent_classes: int = 8,
        layer_units: int = 64,
        blocks: int = 4,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False} | kwargs)
        self.latents = COUNT.check("latents", latents)
        self.latent_classes = COUNT.check("latent_classes", latent_classes)
        self.layer_units, self.seed = COUNT.check("layer_units", layer_units), seed
        self.latent_size, maker = (
            latents * latent_classes,
            LayerMaker(seed, layer_normalization=True),
        )
        self.cell = BlockGRUCell(units, blocks, maker.next_seed())
        self.from_state = maker.dense(layer_units, "silu")
        # Normalising would keep only the sign of a single number.
        self.from_action = LayerMaker(maker.next_seed()).dense(layer_units, "silu")
        self.to_prior, self.to_posterior = (
            maker.perceptron([layer_units], "silu", self.latent_size, 1.0, name)
            for name in ("prior", "posterior")
        )

    def get_config(self) -> dict[str, Any]:
        own = {
            name: getattr(self, name)
            for name in ("latents", "latent_classes", "layer_units", "seed")
        }
        return super().get_config() | own | {"units": self.cell.units, "blocks": self.cell.blocks}

    def build(self, embeddings_shape: Any, actions_shape: Any) -> None:
        self.from_state.build((None, self.cell.units + self.latent_size))
        self.from_action.build((None, actions_shape[-1]))
        self.cell.build((None, 2 * self.layer_units))
        self.to_prior.build((None, self.cell.units))
        self.to_posterior.build((None, self.cell.units + embeddings_shape[-1]))

    def call(
        self, embeddings: Tensor, actions: Tensor, hidden: Tensor, noise: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Follows `[T, B, ...]` embedded observations and the action after each, from `hidden`.

        Returns:
            The `hidden` state before each observation, its `latent`, and its posterior.
        """

        def observe(hidden: Tensor, row: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
            posterior = self.posterior(hidden, row[0])
            latent = self.sample(posterior, *row[2:])
            return self.advance(hidden, latent, row[1]), (hidden, latent, posterior)

        return scan(observe, hidden, (embeddings, actions, *([] if noise is None else [noise])))[1]

    def advance(self, hidden: Tensor, latent: Tensor, action: Tensor) -> Tensor:
        """Returns the next hidden state."""
        parts = self.from_state(tf.concat([hidden, latent], 1)), self.from_action(action)
        return tf.cast(self.cell(tf.concat(parts, 1), [hidden])[0], tf.float32)

    def prior(self, hidden: Tensor) -> Tensor:
        """Returns the probabilities of the latents before the observation is seen."""
        return self._probabilities(self.to_prior(hidden))

    def posterior(self, hidden: Tensor, embedding: Tensor) -> Tensor:
        """Returns their probabilities after it."""
        both = tf.concat([hidden, tf.cast(embedding, tf.float32)], 1)
        return self._probabilities(self.to_posterior(both))

    @staticmethod
    def sample(probabilities: Tensor, noise: Tensor | None = None) -> Tensor:
        """Draws one-hot latents with their probabilities' gradient. No noise gives the mean."""
        if noise is None:
            return flatten_rows(probabilities)
        # Each class waits for an exponential time at its own rate, and the soonest wins.
        times = -tf.math.log(tf.reshape(noise, (-1, *probabilities.shape[1:])))
        times /= tf.stop_gradient(probabilities)
        drawn = tf.cast(times <= tf.reduce_min(times, 1, keepdims=True), tf.float32)
        return flatten_rows(drawn + (probabilities - tf.stop_gradient(probabilities)))

    @staticmethod
    def divergences(
        posterior: Tensor, prior: Tensor, free_nats: Any = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Returns each row's KL(posterior, prior) twice, and at least `free_nats`.

        The first trains only the prior, and the second only the posterior. Weigh them to balance.
        """

        def divergence(left: Tensor, right: Tensor) -> Tensor:
            nats = tf.reduce_sum(flatten_rows(left * tf.math.log(left / right)), 1)
            return tf.maximum(nats, free_nats)

        held = tf.stop_gradient
        return divergence(held(posterior), prior), divergence(posterior, held(prior))

    def _probabilities(self, logits: Tensor) -> Tensor:
        # Classes are not last, because XLA is slow at reducing a short last axis.
        logits = tf.reshape(tf.cast(logits, tf.float32), (-1, self.latent_classes, self.latents))
        weights = tf.exp(logits - tf.stop_gradient(tf.reduce_max(logits, 1, keepdims=True)))
        shares = weights / tf.reduce_sum(weights, 1, keepdims=True)
        return (1 - UNIFORM_SHARE) * shares + UNIFORM_SHARE / self.latent_classes
