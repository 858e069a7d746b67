"""A policy that acts on the state of a world model."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from agents_tk.core.randomness import derive, uniform
from agents_tk.core.specs import EnvSpec
from agents_tk.core.tensors import flatten_rows, map_nest, merge_axes, scan, split_axes
from agents_tk.core.types import Choice, Nest, PolicyStep, Seed, Tensor, TimeStep
from agents_tk.maths.distributions import Joint
from agents_tk.networks.layer_maker import LayerMaker
from agents_tk.policies.base import state_at
from agents_tk.policies.exportable import ExportablePolicy, Workings
from agents_tk.settings.dreamer import DreamerSettings
from agents_tk.world_models import RSSM, symlog
from exporters.formats.specs import ArraySpec
from exporters.formats.wrapper_stack import Affine
from exporters.runtime.info import Info
from exporters.runtime.interface import LOG_PROBABILITY, VALUE

# Of continuous actions, whose bounds count as -1 and 1.
LEAST_STD, MOST_STD = 0.1, 1.0
LARGEST_LOGIT = 3.0
# How many latents an action's chance is averaged over. A power of 2 keeps their noise exact.
LATENT_DRAWS = 32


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
        return self.work_out(step, state, noise)[0]

    def work_out(
        self, step: TimeStep, state: Nest, noise: Tensor | None
    ) -> tuple[PolicyStep, Workings]:
        """Keeps what the latents are drawn from, in place of the features and the scores."""
        posterior, state = self._posterior(step, state)
        features = self.join(state["hidden"], posterior, noise)
        action, _, scores = self.choose(features, step.action_mask, noise)
        chosen = PolicyStep(action, {"hidden": self.advance(features, action)}, (), [scores])
        latents = flatten_rows(posterior)
        if noise is None:
            noise = tf.zeros_like(latents) + np.random.default_rng(0).random(latents.shape[1], "f4")
        drawn = {"noise": tf.ensure_shape(noise[:, : latents.shape[1]], latents.shape)}
        drawn |= {"action": action, "action_mask": step.action_mask}
        return chosen, {"hidden": state["hidden"], "posterior": posterior} | drawn

    def explain(self, workings: Workings, wrappers: Affine | None = None) -> Info:
        """Averages over some latents, of which there are far too many to sum over all.

        Their noises are the drawn one, shifted round a cycle. Any of them would have given the same
        cycle, so given that, the average is exactly the chance of the action.
        """
        steps = (
            2 * np.random.default_rng(1).integers(LATENT_DRAWS, size=self.memory.latent_size) + 1
        )
        turns = np.outer(np.arange(LATENT_DRAWS), steps) / LATENT_DRAWS
        noise, shifts = workings["noise"], (turns % 1).astype(np.float32)[:, None]
        noise = merge_axes(noise + tf.where(noise < 1 - shifts, shifts, shifts - 1))
        hidden, posterior, mask, action = map_nest(
            lambda x: tf.tile(x, [LATENT_DRAWS] + [1] * (x.shape.rank - 1)),
            [workings[name] for name in ("hidden", "posterior", "action_mask", "action")],
        )
        features = self.join(hidden, posterior, noise)
        outputs, log_std = self.action_parameters(features)
        info = self.action_layout.explain(outputs, log_std, mask, action, wrappers)
        info |= {VALUE: self.state_value(features)} if self.state_value else {}
        info = split_axes(info, LATENT_DRAWS)
        chance = tf.reduce_logsumexp(info.pop(LOG_PROBABILITY), 0) - math.log(LATENT_DRAWS)
        return {name: tf.reduce_mean(x, 0) for name, x in info.items()} | {LOG_PROBABILITY: chance}

    def features(self, step: TimeStep, state: Nest) -> tuple[Nest, Nest]:
        """The state moves on only once there is an action."""
        posterior, state = self._posterior(step, state)
        return self.join(state["hidden"], posterior, None), state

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

    def _posterior(self, step: TimeStep, state: Nest) -> tuple[Tensor, Nest]:
        state = state_at(step, state)
        return self.memory.posterior(state["hidden"], self.embed(step)), state

    def _add_memory(self, settings: DreamerSettings, maker: LayerMaker) -> Nest:
        units = settings.recurrent_units
        width = max(settings.hidden_units, default=units)
        self.projection = maker.dense(width, settings.activation)
        sizes = settings.latents, settings.latent_classes, width, settings.recurrent_blocks
        self.memory = RSSM(units, *sizes, maker.next_seed(), name="memory")
        return {"hidden": ArraySpec((units,))}
