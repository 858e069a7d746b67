"""What replay agents with an actor and critics share: their networks, and the critics' loss."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import keras
import tensorflow as tf

from agents_tk.algorithms.agent import EnvLike
from agents_tk.algorithms.gradients import Gradients, differentiate
from agents_tk.algorithms.off_policy import OffPolicyAgent, Sample
from agents_tk.core.specs import EnvSpec
from agents_tk.core.tensors import weighted_mean
from agents_tk.core.types import Logs, Tensor
from agents_tk.networks.critics import Critics
from agents_tk.networks.layer_maker import LayerMaker
from agents_tk.networks.stored import is_loading
from agents_tk.networks.user_layers import penalties
from agents_tk.networks.wiring import is_adapted
from agents_tk.policies.bounded import BoundedPolicy
from agents_tk.settings.replay import BoundedSettings
from exporters.runtime.internals import all_layers


class CriticStep(NamedTuple):
    """What fitting the critics to a sample gave."""

    features: Tensor
    gradients: Gradients
    errors: Tensor
    logs: Logs


class TwinCriticAgent(OffPolicyAgent):
    """The actor and the critics read the same features, which only the critics' loss trains."""

    policy_class: ClassVar[type[BoundedPolicy]]
    settings: BoundedSettings
    policy: BoundedPolicy

    def __init__(
        self,
        env: EnvLike | EnvSpec,
        *,
        seed: int | None = None,
        encoder: keras.Layer | None = None,
        actor: keras.Layer | None = None,
        critics: Sequence[keras.Layer] | None = None,
        **settings: Any,
    ) -> None:
        layers = {"encoder": encoder, "actor": actor, "critics": critics}
        super().__init__(env, seed, settings, layers)
        if encoder is None and self.settings.normalize_observations and not is_loading():
            _refuse_normalization({"actor": actor, "critics": critics})
        maker = LayerMaker(self.seed)
        self.policy = policy = self.policy_class(self.spec, self.settings, maker, encoder, actor)
        self.critics = Critics(self.settings, maker, critics, name="critics")
        features, _ = policy.features(policy.example_step(2), policy.initial_state(2))
        self.critics(features, policy.action(features, None))
        self._finish()

    def user_layers(self) -> dict[str, Any]:
        return {
            "encoder": self.policy.user_encoder(),
            "actor": self.policy.actor if self.policy.from_user else None,
            "critics": list(self.critics.members) if self.critics.from_user else None,
        }

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """Prints the policy's layers, and each critic's. Takes Keras's arguments."""
        super().summary(*args, **kwargs)
        for critic in self.critics.members:
            if isinstance(critic, keras.Model):
                critic.summary(*args, **kwargs)

    def _critic_layers(self) -> list[keras.Layer]:
        return [*self.policy.feature_layers(), self.critics]

    def _regress_critics(self, sample: Sample, target: Tensor) -> CriticStep:
        """Finds the gradients that move each critic's value of the stored actions to `target`."""
        layers = self._critic_layers()
        with tf.GradientTape() as tape:
            features = self._features(sample, training=True)
            q = self.critics(features, sample.action, training=True)
            loss = sample.mean(0.5 * tf.reduce_sum(tf.square(q - target), 0)) + penalties(*layers)
        q_value = weighted_mean(tf.reduce_mean(q, 0), sample.weight) * self.reward_unit.unit()
        logs = {"critic_loss": loss, "q_value": q_value}
        errors = tf.reduce_mean(tf.abs(q - target), 0)
        return CriticStep(features, differentiate(self, tape, loss, *layers), errors, logs)


def _refuse_normalization(models: dict[str, Any]) -> None:
    for name, given in models.items():
        layers = [x for x in keras.tree.flatten(given) if isinstance(x, keras.Layer)]
        if any(is_adapted(inner) for layer in layers for inner in all_layers(layer)):
            raise ValueError(
                f"`{name}` has a `Normalization` layer, but reads features that are standardised "
                "already. Remove that layer, or move it to `encoder`."
            )
