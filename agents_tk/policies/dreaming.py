"""A policy that acts on the state of a world model."""

import math
from typing import Any

import keras
import tensorflow as tf

from agents_tk.core.randomness import derive, uniform
from agents_tk.core.specs import EnvSpec
from agents_tk.core.tensors import merge_axes, scan, split_axes
from agents_tk.core.types import Choice, Nest, PolicyStep, Seed, Tensor, TimeStep
from agents_tk.maths.distributions import Joint
from agents_tk.networks.layer_maker import LayerMaker
from agents_tk.policies.base import state_at
from agents_tk.policies.exportable import ExportablePolicy
from agents_tk.settings.dreamer import DreamerSettings
from agents_tk.world_models import RSSM, symlog
from exporters.formats.specs import ArraySpec

# Of continuous actions, whose bounds count as -1 and 1.
LEAST_STD, MOST_STD = 0.1, 1.0
LARGEST_LOGIT = 3.0


class DreamingPolicy(ExportablePolicy):
    """Its features are the memory and the latents. Its state is the memory after its own action.

    A greedy step takes the latents' probabilities in place of a draw.
    """

    memory: RSSM

    def __init__(
        self, env_spec: EnvSpec, settings: DreamerSettings, seed: int, encoder: keras.Layer | None
    ) -> None:
        super().__init__(env_spec, settings, LayerMaker(seed), encoder, own_network=False)
        layout, maker = self.action_layout, LayerMaker(seed + 1, layer_normalization=True)
        outputs = layout.size + layout.continuous_size
        self.actor = maker.perceptron(
            settings.hidden_units, settings.activation, outputs, 0.01, "actor"
        )
        self.feature_size = settings.recurrent_units + self.memory.latent_size
        self.memory.build(self.embed(self.example_step(2)).shape, (layout.size,))
        self.build_layers([self.actor], lambda features, _: self.scores(features))

    def noise(self, batch_size: Tensor, seed: Seed) -> Tensor:
        for_latents = uniform((batch_size, self.memory.latent_size), derive(seed, 0))
        return tf.concat([for_latents, self.action_layout.noise(batch_size, derive(seed, 1))], 1)

    def call(self, step: TimeStep, state: Nest = (), noise: Tensor | None = None) -> PolicyStep:
        features, _ = self.features(step, state, noise)
        action, _, scores = self.choose(features, step.action_mask, noise)
        return PolicyStep(action, {"hidden": self.advance(features, action)}, (), [scores])

    def features(
        self, step: TimeStep, state: Nest, noise: Tensor | None = None
    ) -> tuple[Nest, Nest]:
        """The state moves on only once there is an action."""
        state = state_at(step, state)
        posterior = self.memory.posterior(state["hidden"], self.embed(step))
        return self.join(state["hidden"], posterior, noise), state

    def unroll(
        self,
        steps: TimeStep,
        state: Nest,
        training: bool = False,
        real: Tensor | None = None,
        actions: Nest = (),
    ) -> tuple[Nest, Nest]:
        def remember(state: Nest, row: tuple[Any, ...]) -> tuple[Nest, Nest]:
            hidden = state_at(row[1], state)["hidden"]
            features = self.join(hidden, self.memory.posterior(hidden, row[0]), None)
            return (state := {"hidden": self.advance(features, row[2])}), (features, state)

        embeddings = split_axes(self.embed(merge_axes(steps), training), steps.first.shape[0])
        starts = steps._replace(observation=(), action_mask=())
        return merge_axes(scan(remember, state, (embeddings, starts, actions))[1])

    def embed(self, step: TimeStep, training: bool = False) -> Tensor:
        """Returns what the posterior reads of `[B]` steps. It must see a mask to foresee one."""
        masks = [tf.cast(x, tf.float32) for x in tf.nest.flatten(step.action_mask)]
        encoded = symlog(self._read(step.observation, training))
        return self.projection(tf.concat([encoded, *masks], 1))

    def join(self, hidden: Tensor, probabilities: Tensor, noise: Tensor | None) -> Tensor:
        """Returns the features of a hidden state, with latents that are drawn for it."""
        own = None if noise is None else noise[:, : self.memory.latent_size]
        return tf.concat([hidden, self.memory.sample(probabilities, own)], 1)

    def advance(self, features: Tensor, action: Nest) -> Tensor:
        """Returns the hidden state that follows an action."""
        hidden, latent = tf.split(features, [self.memory.cell.units, -1], 1)
        return self.memory.advance(hidden, latent, self.encode_action(action))

    def encode_action(self, action: Nest) -> Tensor:
        """Returns `[B, size]` numbers for the action that the env gets."""
        layout = self.action_layout
        encoded = layout.encode(action)
        if (layout.is_mean & ~layout.is_bounded).any():
            # Large actions stay apart, except in format 1, whose models have not seen them so.
            beyond = symlog(layout.encode(action, math.inf) - encoded)
            encoded += self.normalizer.ranges.is_used * beyond
        return layout.within_bounds(encoded)

    def choose(self, features: Nest, action_mask: Nest, noise: Tensor | None) -> Choice:
        layout, (outputs, log_std) = self.action_layout, self.action_parameters(features)
        if noise is None:
            return Choice(layout.distribution(outputs, log_std, action_mask).mode(), (), outputs)
        own = noise[:, self.memory.latent_size :]
        return Choice(layout.sample(outputs, log_std, action_mask, own), (), outputs)

    def distribution(self, features: Tensor, action_mask: Nest) -> Joint:
        """Runs the actor."""
        outputs, log_std = self.action_parameters(features)
        return self.action_layout.distribution(outputs, log_std, action_mask)

    def action_parameters(self, features: Nest, action_mask: Nest = (), action: Nest = ()) -> Nest:
        """Returns the `outputs` and the `log_std` of `ActionLayout.distribution`."""
        layout, outputs = self.action_layout, tf.cast(self.actor(features), tf.float32)
        outputs, stds = outputs[:, : layout.size], outputs[:, layout.size :]
        # Bounded logits leave each choice a chance, so that the model keeps seeing it tried.
        logits = LARGEST_LOGIT * tf.tanh(outputs / LARGEST_LOGIT)
        if not layout.continuous_size:
            return logits, None
        stds = LEAST_STD + (MOST_STD - LEAST_STD) * tf.sigmoid(stds + 2)
        means = tf.where(layout.is_bounded, tf.tanh(outputs), outputs)
        return tf.where(layout.is_mean, means, logits), tf.math.log(stds)

    def scores(self, features: Nest) -> Tensor:
        return self.action_parameters(features)[0]

    def _add_memory(self, settings: DreamerSettings, maker: LayerMaker) -> Nest:
        units = settings.recurrent_units
        width = max(settings.hidden_units, default=units)
        self.projection = maker.dense(width, settings.activation)
        sizes = settings.latents, settings.latent_classes, width, settings.recurrent_blocks
        self.memory = RSSM(units, *sizes, maker.next_seed(), name="memory")
        return {"hidden": ArraySpec((units,))}
