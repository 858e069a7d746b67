"""Twin delayed deep deterministic policy gradient (Fujimoto et al. 2018)."""

import keras
import tensorflow as tf

from agents_tk.algorithms.gradients import Gradients, differentiate, places
from agents_tk.algorithms.off_policy import Sample, Update
from agents_tk.algorithms.tuning import rate_owners
from agents_tk.algorithms.twin_critics import TwinCriticAgent
from agents_tk.core.deferred import KERAS_PACKAGE
from agents_tk.core.tensors import run_if
from agents_tk.core.types import Seed, Tensor
from agents_tk.networks.target import TargetWeights
from agents_tk.networks.user_layers import penalties
from agents_tk.policies.bounded import DeterministicPolicy
from agents_tk.settings.replay import TD3Settings


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class TD3(TwinCriticAgent):
    """Twin delayed DDPG, for bounded, continuous actions.

    Args:
        env: Any env that `fit` takes, or an `EnvSpec`. Only its spec is kept.
        seed: Fixes the weights and all of training. None picks one, and keeps it as `seed`.
        encoder: A Keras model from the observation to features for the actor and the critics.
        actor: A Keras model from the features to the action, before the tanh.
        critics: A list of Keras models, usually two, from `[features, action]` to a value.
        **settings: Any of the settings below.

    Settings:
    """

    settings_class = TD3Settings
    policy_class = DeterministicPolicy
    settings: TD3Settings
    policy: DeterministicPolicy
    log_names = ("loss", "critic_loss", "actor_loss", "q_value")

    def _finish(self) -> None:
        self.target = TargetWeights([*self._critic_layers(), self.policy.actor], name="target")
        super()._finish()

    def prepare(self, num_envs: int) -> int:
        optimizers = rate_owners(self.optimizer)
        if self.settings.policy_delay > 1 and any(
            x.gradient_accumulation_steps for x in optimizers
        ):
            raise ValueError(
                "With `gradient_accumulation_steps`, the optimizer could skip every turn of the "
                "delayed actor. Raise `batch_size` in its place, or set `policy_delay=1`."
            )
        return super().prepare(num_envs)

    def update(self, sample: Sample, seed: Seed) -> Update:
        policy, settings = self.policy, self.settings
        with self.target.in_use():
            next_features = self._next_features(sample)
            noise = self.coefficients["target_noise"] * policy.noise(sample.weight.shape[0], seed)
            largest = self.coefficients["target_noise_clip"]
            noise = tf.clip_by_value(noise, tf.negative(largest), largest)
            next_action = tf.clip_by_value(policy.action(next_features, None) + noise, -1.0, 1.0)
            next_q = tf.reduce_min(self.critics(next_features, next_action), 0)
        critics = self._regress_critics(sample, sample.reward + sample.discount * next_q)

        def for_actor() -> tuple[Gradients, Tensor]:
            with tf.GradientTape() as tape:
                action = policy.action(critics.features, None, training=True)
                q = self.critics(critics.features, action)[0]
                loss = penalties(policy.actor) - sample.mean(q)
            return differentiate(self, tape, loss, policy.actor), loss

        zeros = [tf.zeros(x.shape, x.dtype) for x in policy.actor.trainable_variables]
        idle = {places(self, policy.actor): zeros}, tf.constant(0.0)
        gradients, actor_loss = run_if(self._is_due(settings.policy_delay), for_actor, idle)
        # Scaled, since the log is a mean over all updates.
        actor_loss *= settings.policy_delay
        logs = {"actor_loss": actor_loss, "loss": critics.logs["critic_loss"] + actor_loss}
        return Update(critics.gradients | gradients, logs | critics.logs, critics.errors)

    def apply(self, groups: Gradients) -> None:
        # Either way the optimizer steps once, so that its schedule counts updates.
        step, actors_turn = super().apply, self._is_due(self.settings.policy_delay)
        run_if(actors_turn, lambda: step(groups))
        if self.settings.policy_delay > 1:
            actor = places(self, self.policy.actor)
            run_if(
                ~actors_turn, lambda: step({key: x for key, x in groups.items() if key != actor})
            )
