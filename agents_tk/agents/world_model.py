"""What Dreamer predicts from its policy's features, how it learns that, and how it dreams."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from agents_tk.buffers.replay import Sample
from agents_tk.core.coefficients import Coefficients
from agents_tk.core.randomness import uniform
from agents_tk.core.tensors import map_nest, merge_axes, own_function, scan, split_axes
from agents_tk.core.types import Logs, Nest, Seed, Tensor, TimeStep
from agents_tk.networks.layer_maker import LayerMaker
from agents_tk.policies.dreaming import DreamingPolicy
from agents_tk.recordings.checks import checked_actions, checked_steps
from agents_tk.settings.dreamer import DreamerSettings
from agents_tk.world_models import TwoHotHead
from agents_tk.world_models.decoder import Decoder


class Dream(NamedTuple):
    """`[T, B]` imagined steps."""

    features: Tensor  # With one more row, for where the last action leads.
    action_masks: Nest
    actions: Nest
    rewards: Tensor
    continuations: Tensor  # The chance that the episode does not terminate.


def two_hot_network(
    policy: DreamingPolicy, settings: DreamerSettings, maker: LayerMaker, name: str
) -> keras.Sequential:
    """Returns hidden layers on the policy's features, and then a `TwoHotHead`."""
    hidden = [maker.dense(units, settings.activation) for units in settings.hidden_units]
    network = keras.Sequential([*hidden, TwoHotHead()], name=name)
    network.build((None, policy.feature_size))
    return network


class WorldModel(keras.layers.Layer):
    """The heads that acting does not need, which so stay out of an export."""

    def __init__(
        self, policy: DreamingPolicy, settings: DreamerSettings, maker: LayerMaker
    ) -> None:
        super().__init__(name="world_model")
        # In a closure, or Keras would count and save the policy as this layer's too.
        self._policy = lambda: policy
        self.decoder = Decoder(policy.env_spec, settings, maker, name="decoder")
        self.reward = two_hot_network(policy, settings, maker, "reward")
        self.continuation = maker.perceptron(
            settings.hidden_units, settings.activation, 1, 0.1, "continuation"
        )
        for head in (self.decoder, self.continuation):
            head.build((None, policy.feature_size))
        # Single steps, so that one trace serves episodes of any length.
        steps = [own_function(x) for x in (self._observe_one, self._foresee_one)]
        self._traced_steps = lambda: steps
        self.built = True

    def observe(self, sample: Sample, hot: Coefficients, seed: Seed) -> tuple[Tensor, Tensor, Logs]:
        """Returns the features that `[L * B]` rows start from, their errors, and the losses."""
        policy, memory = self._policy(), self._policy().memory
        length, size = sample.steps.first.shape
        # Each sequence is its first step and then every successor, so a last one is seen too.
        steps = map_nest(lambda x, y: tf.concat([x[0], y], 0), sample.steps, sample.next_step)
        actions = tf.pad(policy.encode_action(sample.action), [(0, size), (0, 0)])
        noise = uniform((actions.shape[0], memory.latent_size), seed)
        *inputs, noise = split_axes((policy.embed(steps, True), actions, noise), length + 1)
        hidden, latent, posterior = merge_axes(memory(*inputs, sample.state["hidden"], noise))
        features = tf.concat([hidden, latent], 1)

        prior = memory.prior(hidden)
        dynamics, representation = memory.divergences(posterior, prior, hot["free_nats"])
        seen = self.decoder.errors(
            features, policy.normalizer(steps.observation), steps.action_mask
        )
        reward_head, goes_on = self.reward.layers[-1], tf.cast(sample.discount > 0, tf.float32)
        rewarded = reward_head.loss(self.reward(features[size:]), sample.reward)
        logits = self._continuation_logits(features[size:])
        continued = tf.nn.softplus(logits) - goes_on * logits

        weight = tf.concat([sample.weight[:size], sample.weight], 0)
        of_steps = hot["reconstruction_coefficient"] * seen + dynamics
        of_steps += hot["representation_coefficient"] * representation
        logs = {
            "loss": tf.reduce_sum(weight * of_steps) + sample.mean(rewarded + continued),
            "reconstruction_loss": sample.mean(seen[size:]),
            "reward_loss": sample.mean(rewarded),
            "continuation_loss": sample.mean(continued),
            "latent_kl": sample.mean(memory.divergences(posterior, prior, 0.0)[0][size:]),
        }
        return features[:-size], of_steps[size:] + rewarded + continued, logs

    def dream(self, starts: Tensor, length: int, seed: Seed) -> Dream:
        """Plays the policy from `[B]` features, with latents from the prior."""
        policy = self._policy()

        def step(features: Tensor, noise: Tensor) -> tuple[Tensor, Nest]:
            mask = self.decoder.action_mask(features)
            action = policy.choose(features, mask, noise).action
            return (following := self._follow(features, action, noise)), (following, mask, action)

        noise = split_axes(policy.noise(length * starts.shape[0], seed), length)
        later, masks, actions = scan(step, starts, noise, differentiable=False)[1]
        rows = merge_axes(later)
        outcomes = self._rewards(rows), tf.sigmoid(self._continuation_logits(rows))
        features = tf.concat([starts[None], later], 0)
        return Dream(features, masks, actions, *split_axes(outcomes, length))

    def predict(self, observations: Any, actions: Any, action_masks: Any) -> dict[str, Nest]:
        """Does the work of `Dreamer.imagine`."""
        policy = self._policy()
        seen = checked_steps(policy.env_spec, observations, action_masks)
        taken = policy.from_env(checked_actions(policy.env_spec, actions))
        known, total = len(seen.first), len(tf.nest.flatten(taken)[0])
        if total < known:
            raise ValueError(
                f"{known} observations need at least {known} `actions`. Received: {total}"
            )
        observe, foresee = self._traced_steps()
        state, predictions = policy.initial_state(1), []
        for index in range(total):
            action = map_nest(lambda x, i=index: x[i : i + 1], taken)
            if index < known:
                features, state = observe(
                    map_nest(lambda x, i=index: x[i : i + 1], seen), state, action
                )
            if index >= known - 1:
                features, prediction = foresee(features, action)
                predictions.append(prediction)
        return map_nest(lambda *rows: np.concatenate(rows), *predictions)

    def _observe_one(self, step: TimeStep, state: Nest, action: Nest) -> tuple[Tensor, Nest]:
        features, _ = self._policy().features(step, state)
        return features, {"hidden": self._policy().advance(features, action)}

    def _foresee_one(self, features: Tensor, action: Nest) -> tuple[Tensor, dict[str, Nest]]:
        following = self._follow(features, action, None)
        observations = self._policy().normalizer.undo(self.decoder.observation(following))
        return following, {"observations": observations, "rewards": self._rewards(following)}

    def _follow(self, features: Tensor, action: Nest, noise: Tensor | None) -> Tensor:
        policy = self._policy()
        hidden = policy.advance(features, action)
        return policy.join(hidden, policy.memory.prior(hidden), noise)

    def _rewards(self, features: Tensor) -> Tensor:
        return self.reward.layers[-1].predict(self.reward(features))

    def _continuation_logits(self, features: Tensor) -> Tensor:
        return tf.cast(self.continuation(features), tf.float32)[:, 0]
