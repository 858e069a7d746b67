"""AlphaZero (Silver et al. 2018): a network that learns what its own search finds."""

import os
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from agents_tk.algorithms.agent import EnvLike
from agents_tk.algorithms.on_policy import Batch, OnPolicyAgent
from agents_tk.core.deferred import KERAS_PACKAGE
from agents_tk.core.rules import Rule
from agents_tk.core.specs import EnvSpec
from agents_tk.core.tensors import merge_axes, weighted_mean
from agents_tk.core.types import Logs, Nest, Rollout, Tensor
from agents_tk.maths.returns import search_returns
from agents_tk.policies.base import seeded_actor
from agents_tk.policies.searching import SearchingPolicy, WithSearch, find_game, storable
from agents_tk.settings.on_policy import AlphaZeroSettings
from agents_tk.training.consent import Consent

_SIMULATIONS = Rule(int, at_least=0, at_most=100_000)


class _Targets(NamedTuple):
    policy: Tensor
    value: Tensor


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class AlphaZero(OnPolicyAgent):
    """Plays both sides of a game with a tree search. `act` and `export` use the network alone.

    Args:
        env: A `Game` with a `state_of`, or its name. Or an `EnvSpec`, with `game`.
        seed: Fixes the weights and all of training. None picks one, and keeps it as `seed`.
        encoder: A Keras model from the observation to features for the actor and the critic.
        network: A Keras model that replaces both, and returns `(logits, value)`.
        game: The game to search. None: `env`.
        **settings: Any of the settings below.

    Settings:
    """

    settings_class = AlphaZeroSettings
    settings: AlphaZeroSettings
    policy: SearchingPolicy
    log_names = ("loss", "policy_loss", "value_loss")
    plays_both_sides = True

    def __init__(
        self,
        env: EnvLike | EnvSpec,
        *,
        seed: int | None = None,
        encoder: keras.Layer | None = None,
        network: keras.Layer | None = None,
        game: EnvLike | None = None,
        **settings: Any,
    ) -> None:
        rules = find_game(env if game is None else game)
        super().__init__(env, seed, settings, {"encoder": encoder, "network": network})
        self.policy = SearchingPolicy(
            self.spec, self.settings, self.seed, encoder, network, rules, self.coefficients
        )
        self._finish()

    def user_layers(self) -> dict[str, Any]:
        layers = {"encoder": self.policy.user_encoder(), "network": self.policy.network}
        return layers | {"game": storable(self.policy.game)}

    def with_search(self, simulations: int) -> Any:
        """Returns a policy with `act`, which searches with the agent's present weights."""
        return seeded_actor(self._served(simulations), self.seed)

    def export(self, base: str | os.PathLike[str], simulations: int = 0, **options: bool) -> str:
        """Exports the network, or with `simulations` the network and a search of that size.

        The options are those of any agent's `export`.
        """
        notes = {"simulations": simulations}
        return self._export(base, notes, Consent(**options), self._served(simulations))

    def raw_values(self, features: Nest, observation: Nest) -> Tensor:
        """Returns the critic's `[B]` values in the env's units."""
        return self.policy.value(features, observation) * self.value_unit()

    def value_unit(self) -> Tensor:
        """Returns the return that a value of 1 stands for."""
        return self.policy.reward_unit.unit()

    def targets(self, rollout: Rollout, features: Nest, states: Nest, primed: Tensor) -> _Targets:
        data, hot = rollout.transitions, self.coefficients
        keeps_turn = self.policy.keeps_turn(
            *merge_axes((data.step.observation, data.next_step.observation))
        )
        factors = tf.where(
            tf.reshape(keeps_turn, data.valid.shape), hot["discount"], -hot["discount"]
        )
        factors = tf.where(data.terminated, 0.0, factors)
        # What follows a move that was only tried out says nothing of the position's worth.
        is_cut = ~data.extras["is_best"] | (data.truncated & ~data.terminated)
        values = search_returns(
            data.reward, data.extras["value"], factors, is_cut, hot["value_lambda"]
        )
        self.policy.reward_unit.update(data)
        return _Targets(data.extras["policy"], values / self.value_unit())

    def loss_terms(self, sequences: Batch) -> Logs:
        batch, features = merge_axes(sequences), self._features(sequences, training=True)
        distribution, value = self.policy.distribution_and_value(features, batch.step, batch.action)
        log_probs = tf.maximum(tf.nn.log_softmax(distribution.parts.logits[:, 0]), -1e3)
        logs = {
            "policy_loss": weighted_mean(
                -tf.reduce_sum(batch.targets.policy * log_probs, 1), batch.weight
            ),
            "value_loss": weighted_mean(tf.square(value - batch.targets.value), batch.weight),
        }
        return logs | {
            "loss": logs["policy_loss"]
            + self.coefficients["value_coefficient"] * logs["value_loss"]
        }

    def _served(self, simulations: int) -> Any:
        simulations = _SIMULATIONS.check("simulations", simulations)
        return WithSearch(self.policy, simulations) if simulations else self.policy
