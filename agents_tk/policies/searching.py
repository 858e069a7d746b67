"""A policy that trains by searching a game, and acts with or without the search."""

from typing import Any

import keras
import tensorflow as tf

from agents_tk.core.coefficients import Coefficients
from agents_tk.core.randomness import make_seed, uniform
from agents_tk.core.specs import EnvSpec
from agents_tk.core.tensors import own_function
from agents_tk.core.types import Choice, Nest, PolicyStep, Seed, Tensor, TimeStep
from agents_tk.envs import registry
from agents_tk.envs.game import Game
from agents_tk.envs.tensor_env import TensorEnv
from agents_tk.networks.layer_maker import LayerMaker
from agents_tk.networks.reward_scaling import RewardUnit
from agents_tk.policies.actor_critic import ActorCritic
from agents_tk.policies.exportable import Workings
from agents_tk.search.tree_search import SearchResult, TreeSearch
from agents_tk.settings.on_policy import AlphaZeroSettings
from exporters.formats.arrays import MASK_KEY
from exporters.runtime.info import Info
from exporters.runtime.interface import LOG_PROBABILITY, PROBABILITIES, VALUE
from exporters.runtime.signatures import Served


def find_game(given: Any) -> Game:
    """Returns a `Game` that was given as itself, by a name, or by a function that makes it."""
    factory = (
        registry.find_factory(given) if isinstance(given, str) and "://" not in given else given
    )
    game = factory() if callable(factory) else factory
    if not isinstance(game, Game):
        raise ValueError(
            f"AlphaZero needs a `Game`, such as {' or '.join(registry.GAMES)}. Received: {given!r}"
        )
    return game


def storable(game: Game | None) -> Game | str | None:
    """Returns a built-in game's name, and any other game as it is."""
    return next((name for name, kind in registry.GAMES.items() if type(game) is kind), game)


class SearchingPolicy(ActorCritic):
    """It is served as any actor-critic is. Only `explore_in` searches.

    Attributes:
        game: What a search from an observation needs. None if the game has no `state_of`, and so
            can only be searched in training, from the state that is being played.
    """

    def __init__(
        self,
        env_spec: EnvSpec,
        settings: AlphaZeroSettings,
        maker: LayerMaker,
        encoder: keras.Layer | None,
        network: keras.Layer | None,
        game: Game | None,
        coefficients: Coefficients,
    ) -> None:
        super().__init__(env_spec, settings, maker, encoder, network)
        self.game, self._settings, self._coefficients = game, settings, coefficients
        # In the policy, since a search adds the critic's values to the game's own rewards.
        self.reward_unit = RewardUnit(name="reward_unit")
        self.value_scale = lambda: (self.reward_unit.unit(), 0.0)
        try:
            if game is not None:
                game.state_of(self.example_step(1).observation)
        except NotImplementedError:
            self.game = None

    def noise(self, batch_size: Tensor, seed: Seed) -> Tensor:
        """Uniform: for each move one number to draw it and one for its prior, and then two more."""
        return uniform((batch_size, 2 * self.action_layout.size + 2), seed)

    def choose(self, features: Nest, action_mask: Nest, noise: Tensor | None) -> Choice:
        return super().choose(features, action_mask, None if noise is None else self.gumbel(noise))

    # Its noise has another form, and draws from the same distribution.
    explain = ActorCritic.explain

    def explore(self, step: TimeStep, state: Nest, noise: Tensor) -> PolicyStep:
        """With no game to search it follows the network, which gives a rollout its layout."""
        logits, value = self.evaluate_positions(step.observation)
        action = self.call(step, state, noise).action
        mover = tf.zeros_like(value, tf.int32)
        return PolicyStep(action, state, _extras(tf.nn.softmax(logits), value, mover > 0, mover))

    def explore_in(
        self, env: TensorEnv, env_state: Nest, step: TimeStep, state: Nest, noise: Tensor
    ) -> PolicyStep:
        assert isinstance(env, Game)
        try:  # A game's own `state_of` may leave out what the player cannot see.
            root = env.state_of(step.observation)
        except NotImplementedError:
            root = env_state
        size, share = self.action_layout.size, self._settings.root_noise
        legal = tf.cast(step.action_mask, tf.float32) if self.spec.action_mask else 1.0
        # Exponential draws, as shares of their sum, are Dirichlet noise with an alpha of 1.
        draws = -tf.math.log(noise[:, size : 2 * size]) * legal
        draws = tf.math.divide_no_nan(draws, tf.reduce_sum(draws, 1, keepdims=True))
        seed = tf.bitcast(noise[0, -2:], tf.int32)
        simulations = self._settings.simulations
        found = self._search(env, root, step, simulations, seed, lambda x: x + share * (draws - x))
        is_random = noise[:, -1] < self._settings.random_moves
        weights = tf.where(is_random[:, None], legal, found.visits)
        action = tf.argmax(tf.math.log(weights) + self.gumbel(noise), 1, tf.int32)
        is_best, mover = action == tf.cast(found.action, tf.int32), env.player(root)
        extras = _extras(found.visits / simulations, found.value, is_best, mover)
        return PolicyStep(action[:, None], state, extras)

    def search(self, step: TimeStep, simulations: int, seed: Seed) -> SearchResult:
        """Searches from the positions that are shown."""
        assert self.game is not None
        return self._search(
            self.game, self.game.state_of(step.observation), step, simulations, seed
        )

    def _search(
        self,
        game: Game,
        root: Nest,
        step: TimeStep,
        simulations: int,
        seed: Seed,
        root_prior: Any = None,
    ) -> SearchResult:
        options = {
            "exploration": self._settings.exploration,
            "discount": self._coefficients["discount"],
        }
        search, observation = (
            TreeSearch(game, simulations, network=self.evaluate_positions, **options),
            step.observation,
        )
        if MASK_KEY in getattr(game.observation_space, "spaces", ()):
            observation = {**observation, MASK_KEY: step.action_mask}
        return search(root, observation, seed, root_prior)

    def evaluate_positions(self, observation: Nest) -> tuple[Tensor, Tensor]:
        """Returns the network's logits of positions, and their values in the game's units."""
        features, _ = self.features(TimeStep(observation, (), None), ())
        if self.network is None:
            logits, value = self.scores(features), self.value(features)
        else:
            logits, value = self._both(features, False)
        return logits, value * self.reward_unit.unit()

    def gumbel(self, noise: Tensor) -> Tensor:
        """Returns the Gumbel noise that draws a move."""
        return -tf.math.log(-tf.math.log(noise[:, : self.action_layout.size]))


def _extras(policy: Tensor, value: Tensor, is_best: Tensor, mover: Tensor) -> dict[str, Tensor]:
    return {"policy": policy, "value": value, "is_best": is_best, "mover": tf.cast(mover, tf.int32)}


class WithSearch:
    """The same weights, served with a search before each move."""

    def __init__(self, policy: SearchingPolicy, simulations: int) -> None:
        if policy.game is None:
            raise ValueError(
                "A policy that searches needs a game with `state_of(observation)`, and the agent "
                "was not made with one. Pgx's have none. Leave the simulations out, to use the "
                "network alone."
            )
        self._policy, self._simulations, self.spec = policy, simulations, policy.spec
        self.seen, self.reservoir, self.wrappers = policy.seen, policy.reservoir, policy.wrappers
        # Always traced, since a game that runs eagerly refuses a mask that does not fit its board.
        self._search = own_function(policy.search)

    def serve(
        self, observation: Nest, state: Nest, action_mask: Nest, seed: Seed | None
    ) -> tuple[Nest, Nest]:
        """Takes the most visited move, or draws one by the visits."""
        return self._choose(observation, action_mask, seed).action, state

    def serve_with_scores(
        self, observation: Nest, state: Nest, action_mask: Nest, seed: Seed | None
    ) -> Served:
        """Its scores are the network's for the position that the search starts from."""
        scores = list(self._policy.evaluate_positions(observation))
        found = self._choose(observation, action_mask, seed)
        return Served(found.action, state, scores, found._asdict())

    def explain(self, workings: Workings) -> Info:
        """Returns the shares of this search's visits, and the value that it has found."""
        shares = workings["visits"] / tf.reduce_sum(workings["visits"], 1, keepdims=True)
        chance = tf.gather(shares, tf.cast(workings["action"], tf.int32), batch_dims=1)
        return {
            LOG_PROBABILITY: tf.math.log(chance),
            PROBABILITIES: shares,
            VALUE: workings["value"],
        }

    def _choose(self, observation: Nest, action_mask: Nest, seed: Seed | None) -> SearchResult:
        step = TimeStep(observation, action_mask, None)
        found = self._search(step, self._simulations, make_seed(0) if seed is None else seed)
        if seed is None:
            return found
        noise = self._policy.gumbel(self._policy.noise(tf.size(found.action), seed))
        action = tf.argmax(tf.math.log(found.visits) + noise, 1)
        return found._replace(action=tf.cast(action, found.action.dtype))
