"""A stochastic policy, with a critic that reads the same features."""

import keras
import tensorflow as tf

from agents_tk.distributions import Joint
from agents_tk.networks.layer_maker import LayerMaker
from agents_tk.networks.user_layers import call_layer, require_layer, require_outputs
from agents_tk.policies.base import Policy
from agents_tk.settings import Settings
from agents_tk.specs import EnvSpec
from agents_tk.types import Nest, Seed, Tensor


class ActorCritic(Policy):
    """Two perceptrons on the features, or the user's one `network` with both outputs."""

    def __init__(
        self,
        env_spec: EnvSpec,
        settings: Settings,
        seed: int,
        encoder: keras.Layer | None,
        network: keras.Layer | None,
        initial_log_std: float,
    ) -> None:
        maker = LayerMaker(seed)
        super().__init__(env_spec, settings, maker, encoder, own_network=network is not None)
        self.network = require_layer("network", network)
        if network is None:
            hidden = settings.hidden_units, settings.activation
            # A small last layer makes the first policy nearly uniform.
            self.actor = maker.perceptron(*hidden, self.action_layout.size, 0.01, "actor")
            self.critic = maker.perceptron(*hidden, 1, 1.0, "critic")
        self.log_std = None
        if size := self.action_layout.continuous_size:
            initializer = keras.initializers.Constant(initial_log_std)
            self.log_std = self.add_weight(
                (size,), initializer, "float32", autocast=False, name="log_std"
            )
        self._build_layers(
            [self.actor, self.critic] if network is None else [],
            lambda features, step: self.distribution_and_value(features, step.action_mask),
        )

    def noise(self, batch_size: Tensor, seed: Seed) -> Tensor:
        return self.action_layout.noise(batch_size, seed)

    def scores(self, features: Nest) -> Tensor:
        outputs = self.actor(features) if self.network is None else self._both(features, False)[0]
        return tf.cast(outputs, tf.float32)

    def choose(self, features: Nest, action_mask: Nest, noise: Tensor | None) -> tuple[Nest, Nest]:
        outputs = self.scores(features)
        distribution = self.action_layout.distribution(outputs, self.log_std, action_mask)
        if noise is None:
            return distribution.mode(), ()
        action = self.action_layout.sample(outputs, self.log_std, action_mask, noise)
        return action, {"log_prob": distribution.log_prob(action)}

    def extras_of(self, features: Nest, action_mask: Nest, state: Nest, action: Nest) -> Nest:
        return {"log_prob": self.distribution(features, action_mask).log_prob(action)}

    def distribution(self, features: Nest, action_mask: Nest) -> Joint:
        """Runs the actor."""
        return self.action_layout.distribution(self.scores(features), self.log_std, action_mask)

    def drawing(self) -> tuple[str, dict[str, keras.Variable]]:
        return "stochastic", {} if self.log_std is None else {"log_std": self.log_std}

    def own_perceptron(self) -> keras.Sequential | None:
        return self.actor if self.network is None else None

    def value(self, features: Nest, training: bool = False) -> Tensor:
        """Returns the critic's `[B]` values."""
        if self.network is not None:
            return self._both(features, training)[1]
        return tf.cast(self.critic(features), tf.float32)[:, 0]

    def distribution_and_value(self, features: Nest, action_mask: Nest) -> tuple[Joint, Tensor]:
        """Runs the actor and the critic, with one call of a user's network."""
        if self.network is None:
            outputs, value = self.actor(features), self.value(features)
        else:
            outputs, value = self._both(features, False)
        outputs = tf.cast(outputs, tf.float32)
        return self.action_layout.distribution(outputs, self.log_std, action_mask), value

    def _both(self, features: Nest, training: bool) -> list[Tensor]:
        result = call_layer("network", self.network, features, training)
        meaning = (
            "the pair `(action_outputs, value)`, with a logit for each discrete choice and a mean "
            "for each continuous element"
        )
        return require_outputs("network", result, meaning, (self.action_layout.size,), ())
