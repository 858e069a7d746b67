"""An epsilon-greedy policy over learned action values."""

import keras
import numpy as np
import tensorflow as tf

from agents_tk.core.coefficients import Coefficients
from agents_tk.core.randomness import uniform
from agents_tk.core.specs import EnvSpec, choice_counts, mask_groups
from agents_tk.core.types import Choice, Logs, Nest, PolicyStep, Seed, Tensor, TimeStep
from agents_tk.maths.distributions import MASKED_LOGIT
from agents_tk.networks.layer_maker import LayerMaker
from agents_tk.networks.user_layers import call_layer, require_layer, require_outputs
from agents_tk.networks.wiring import refuse_activation
from agents_tk.policies.base import Policy
from agents_tk.settings.replay import DQNSettings, PQNSettings


class QPolicy(Policy):
    """Values each combination of an action's discrete elements, the last changing fastest.

    An action, as sampled, is the number of its combination.
    """

    def __init__(
        self,
        env_spec: EnvSpec,
        settings: DQNSettings | PQNSettings,
        maker: LayerMaker,
        encoder: keras.Layer | None,
        network: keras.Layer | None,
        *,
        dueling: bool = False,
        quantiles: int = 1,
    ) -> None:
        super().__init__(env_spec, settings, maker, encoder, own_network=network is not None)
        self._settings, self._dueling = settings, dueling
        counts = np.concatenate([choice_counts(leaf) for leaf in tf.nest.flatten(env_spec.action)])
        numbers = np.arange(counts.prod())[:, None]
        self._strides = counts.prod() // counts.cumprod()
        self._choices = (numbers // self._strides % counts).astype(np.int32)
        self._mask_columns = self._choices + mask_groups(env_spec)
        self._shape = len(self._choices), quantiles
        self.from_user = network is not None
        if network is None:
            outputs = (len(self._choices) + dueling) * quantiles
            hidden = settings.hidden_units, settings.activation
            network = maker.perceptron(*hidden, outputs, 0.1, "q_network")
        self.network = require_layer("network", network)
        self.epsilon = self.add_weight((), "zeros", "float32", trainable=False, autocast=False)
        self._build_layers([] if self.from_user else [network], self._use_all)

    def quantiles(self, features: Nest, training: bool = False) -> Tensor:
        """Returns `[B, actions, quantiles]` of the return. Their mean is an action's value."""
        result = call_layer("network", self.network, features, training)
        if not self.from_user:
            result = tf.reshape(result, (-1, self._shape[0] + self._dueling, self._shape[1]))
            result = (result[:, :-1], result[:, -1]) if self._dueling else result
        if not self._dueling:
            return require_outputs("network", result, "each action's value", self._shape)[0]
        advantages, value = require_outputs(
            "network", result, "the pair `(advantages, value)`", self._shape, (1, self._shape[1])
        )
        return value + advantages - tf.reduce_mean(advantages, axis=1, keepdims=True)

    def scores(self, features: Nest) -> Tensor:
        return tf.reduce_mean(self.quantiles(features), axis=2)

    def best(self, scores: Tensor, action_mask: Nest) -> Tensor:
        """Returns the legal action with the highest mean of `[B, actions, N]` scores."""
        scores = tf.reduce_mean(scores, axis=2)
        if tf.is_tensor(action_mask):
            legal = self._legal(action_mask)
            # An episode that was cut off may end on an empty mask, and still has a value.
            legal |= ~tf.reduce_any(legal, axis=1, keepdims=True)
            scores = tf.where(legal, scores, MASKED_LOGIT)
        return tf.argmax(scores, 1, tf.int32)

    def action_parameters(self, features: Nest, action_mask: Nest, action: Nest) -> Nest:
        # A choice's logit is the value of the best legal combination that has it.
        values = self.scores(features)
        if tf.is_tensor(action_mask):
            values = tf.where(self._legal(action_mask), values, MASKED_LOGIT)
        if self._choices.shape[1] == 1:
            return values, None
        columns = np.arange(self.action_layout.size)[:, None, None]
        has_choice = (self._mask_columns == columns).any(axis=2)
        return tf.reduce_max(tf.where(has_choice, values[:, None], MASKED_LOGIT), axis=2), None

    def noise(self, batch_size: Tensor, seed: Seed) -> Tensor:
        return uniform((batch_size, 1 + self._shape[0]), seed)

    def choose(self, features: Nest, action_mask: Nest, noise: Tensor | None) -> Choice:
        scores = values = self.quantiles(features)
        if noise is not None:
            # The best of random scores is any legal action, with equal chances.
            coin, at_random = tf.split(noise[:, :, None], [1, self._shape[0]], axis=1)
            scores = tf.where(coin < self.epsilon, at_random, scores)
        return Choice(self.best(scores, action_mask), (), values)

    def drawing_logits(self, features: Nest, action_mask: Nest) -> Tensor:
        greedy = tf.one_hot(self.best(self.quantiles(features), action_mask), self._shape[0])
        legal = self._shape[0]
        if tf.is_tensor(action_mask):
            legal = tf.maximum(tf.reduce_sum(tf.cast(action_mask, tf.float32), 1, True), 1.0)
        chances = (1 - self.epsilon) * greedy + self.epsilon / legal
        return tf.maximum(tf.math.log(chances), MASKED_LOGIT)

    def explore(self, step: TimeStep, state: Nest, noise: Tensor) -> PolicyStep:
        return self.call(step, state, noise)._replace(extras=state)

    def follow_schedule(self, env_steps: Tensor, coefficients: Coefficients) -> None:
        settings, env_steps = self._settings, tf.cast(env_steps, tf.float32)
        # Only cloning gives statistics without env steps. Such a policy is no beginner.
        is_cloned = (env_steps <= 0) & (self.normalizer.count > 0)
        share = tf.where(is_cloned, 1.0, tf.minimum(env_steps / settings.epsilon_decay_steps, 1.0))
        epsilon = (1 - share) * settings.initial_epsilon + share * settings.final_epsilon
        epsilon = coefficients.otherwise("epsilon", epsilon)
        warmup_steps = getattr(settings, "warmup_steps", 0)
        self.epsilon.assign(tf.where((env_steps < warmup_steps) & ~is_cloned, 1.0, epsilon))

    def schedule_logs(self) -> Logs:
        return {"epsilon": float(self.epsilon.numpy())}

    def to_env(self, action: Nest) -> Nest:
        return super().to_env(self.action_layout.split(tf.gather(self._choices, action)))

    def from_env(self, action: Nest) -> Nest:
        choices = tf.concat(tf.nest.flatten(super().from_env(action)), axis=1)
        return tf.reduce_sum(choices * self._strides.astype(np.int32), axis=1)

    def drawing(self) -> tuple[str, dict[str, keras.Variable]]:
        return "values", {"epsilon": self.epsilon}

    def own_perceptron(self) -> keras.Sequential | None:
        return None if self.from_user else self.network

    def as_scores(self, outputs: np.ndarray) -> np.ndarray:
        means = outputs.reshape(*outputs.shape[:-1], -1, self._shape[1]).mean(-1)
        if not self._dueling:
            return means
        return means[..., -1:] + means[..., :-1] - means[..., :-1].mean(-1, keepdims=True)

    def user_network(self) -> keras.Layer | None:
        """Returns the network if it is the user's."""
        return self.network if self.from_user else None

    def _use_all(self, features: Nest, step: TimeStep) -> None:
        because = "its outputs are action values, and no probabilities"
        refuse_activation("network", self.quantiles(features), {"Softmax"}, because)

    def _legal(self, action_mask: Tensor) -> Tensor:
        return tf.reduce_all(tf.gather(action_mask, self._mask_columns, axis=1), axis=2)


def of_action(quantiles: Tensor, action: Tensor) -> Tensor:
    """Picks `[B, N]` from `[B, actions, N]`. Unlike a gather, it has a dense gradient."""
    return tf.reduce_sum(tf.one_hot(action, quantiles.shape[1])[:, :, None] * quantiles, axis=1)
