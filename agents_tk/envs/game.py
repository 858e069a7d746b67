"""The protocol for compiled two-player games, and one move in any compiled env."""

import abc
from typing import Any, NamedTuple, Self

import keras
import tensorflow as tf

from agents_tk.core.specs import EnvSpec
from agents_tk.core.tensors import map_nest
from agents_tk.core.types import Nest, Seed, Tensor, TimeStep
from agents_tk.envs.tensor_env import TensorEnv, own_reward, per_row, standing_for
from exporters.formats.arrays import is_same_layout, split_mask
from exporters.formats.specs import ArraySpec, leaves_like, pack


class Game(TensorEnv):
    """A compiled env in which two players take turns, and one's gain is the other's loss.

    An observation and a mask are those of the player who is to move. A reward is that of the player
    who has moved. The action is one `Discrete` choice, and each player has a turn before the end.
    """

    _arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        game = super().__new__(cls)
        game._arguments = {"args": args, "kwargs": kwargs}
        return game

    @abc.abstractmethod
    def player(self, state: Nest) -> Tensor:
        """Returns 0 or 1 for each game: who is to move. A player may move several times running."""

    def state_of(self, observation: Nest) -> Nest:
        """Returns the state behind an observation less its mask, for a policy that searches."""
        raise NotImplementedError(
            f"{type(self).__name__} needs a `state_of(observation)` to be searched by a policy."
        )

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments, for saving an `AlphaZero` agent."""
        return keras.saving.serialize_keras_object(self._arguments)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Undoes `get_config`."""
        arguments = keras.saving.deserialize_keras_object(config)
        return cls(*arguments["args"], **arguments["kwargs"])


class Move(NamedTuple):
    """What `step` returns, with every part a tensor that leads with the batch."""

    state: Nest
    observation: Nest
    reward: Tensor
    terminated: Tensor
    truncated: Tensor

    @classmethod
    def make(cls, env: TensorEnv, state: Nest, action: Tensor, seed: Seed) -> "Move":
        """Steps the env."""
        state, observation, *numbers = env.step(state, action, seed)
        pairs = zip(numbers, (tf.float32, tf.bool, tf.bool), strict=True)
        rows = tf.shape(tf.nest.flatten(action)[0])[:1]
        reward, *flags = (tf.broadcast_to(per_row(x, dtype), rows) for x, dtype in pairs)
        if own_reward(numbers[0]) is not numbers[0]:
            reward = standing_for(reward, numbers[0])
        state, observation = map_nest(tf.convert_to_tensor, (state, observation))
        return cls(state, observation, reward, *flags)


def look(env: TensorEnv, spec: EnvSpec, state: Nest, observation: Nest) -> TimeStep:
    """Returns what a policy is shown, for a batch of any size."""
    observation, mask = split_mask(observation)
    values = leaves_like(spec.observation, observation, "observation", spare_keys=True)
    pairs = zip(tf.nest.flatten(spec.observation), values, strict=True)
    observation = pack(spec.observation, (_shaped(leaf, x) for leaf, x in pairs))
    mask = env.action_mask(state) if mask is None else mask
    first = tf.zeros(tf.shape(tf.nest.flatten(observation)[0])[:1], tf.bool)
    return TimeStep(observation, () if mask is None else tf.cast(mask, tf.bool), first)


def _shaped(leaf: ArraySpec, value: Any) -> Tensor:
    tensor = tf.cast(value, leaf.dtype)
    if tensor.shape[1:] != leaf.shape and is_same_layout(tensor.shape[1:], leaf.shape):
        return tf.reshape(tensor, (-1, *leaf.shape))
    return tensor


def count_moves(spec: EnvSpec) -> int:
    """Returns the number of actions, which must be one choice from 0."""
    action = spec.action
    if not (isinstance(action, ArraySpec) and action.categorical) or action.shape or action.minimum:
        raise ValueError(f"The action must be one `Discrete` choice from 0. Received: {action}")
    return int(action.maximum) + 1
