"""LinUCB (Li et al. 2010) and linear Thompson sampling (Agrawal and Goyal 2013)."""

from collections.abc import Collection

import tensorflow as tf

from agents_tk.algorithms.agent import Agent
from agents_tk.collectors.logged import new_rows
from agents_tk.core.tensors import merge_axes, weighted_mean
from agents_tk.core.types import Rollout, Seed, Tensor
from agents_tk.policies.bandits import LinearPolicy
from agents_tk.settings.logs import STEPS_PER_ROLLOUT, LinearBanditSettings


class LinearBandit(Agent):
    """A contextual bandit that solves a ridge regression for each arm's reward.

    It learns from each row of a dataset once, so `len(data)` steps are all that it needs.

    Args:
        env: A dataset, any env that `fit` takes, or an `EnvSpec`. Only its spec is kept.
        seed: Fixes all of training. None picks one, and keeps it as `seed`.
        encoder: A Keras model from the observation to features. It is not trained.
        **settings: Any of the settings below.

    Settings:
    """

    Settings = LinearBanditSettings
    network_names = ("encoder",)
    settings: LinearBanditSettings
    policy: LinearPolicy
    tolerates_lag = learns_from_logs = True

    def make_policy(self) -> LinearPolicy:
        return LinearPolicy(self.spec, self.settings, self.layer_maker, **self.user_networks())

    def prepare(self, num_envs: int, length: int | None = None) -> int:
        return length or self.settings.rollout_length or max(1, STEPS_PER_ROLLOUT // num_envs)

    def learn(self, rollout: Rollout, seed: Seed) -> tuple[Tensor, Tensor]:
        policy, data, weights = self.policy, merge_axes(rollout.transitions), new_rows(rollout)
        features, _ = policy.features(data.step, ())
        policy.rewards.update(data.reward, weights)
        errors = policy.error(features, data.action, data.reward)
        policy.model.add(
            *policy.inputs(features, data.action[:, None]), data.action, data.reward, weights
        )
        policy.model.solve(policy.rewards, self.settings.ridge)
        loss = weighted_mean(tf.square(errors) / 2, tf.cast(data.valid, tf.float32))
        return tf.constant(1), self.log_vector.pack({"loss": loss})

    def follow_settings(self, changed: Collection[str] = ()) -> None:
        super().follow_settings(changed)
        if "ridge" in changed:
            self.policy.model.solve(self.policy.rewards, self.coefficients["ridge"])
