"""The protocol for envs written in TensorFlow ops."""

import abc
from collections.abc import Callable
from typing import Any, TypeVar

import gymnasium
import tensorflow as tf

from agents_tk.core.randomness import make_seed
from agents_tk.core.types import Nest, Seed, Tensor
from exporters.formats.arrays import LARGEST_FLOAT

Result = TypeVar("Result")
STEP_RESULT = "(state, observation, reward, terminated, truncated)"


class TensorEnv(abc.ABC):
    """An env that compiles into the training program.

    Its methods are pure functions of batches: all that changes is in `state`, a nest of tensors
    whose first axis is the batch, and all randomness comes from stateless ops on `seed`. The env
    never resets itself. `agents_tk.envs.check_env` tests these rules.

    Attributes:
        observation_space: The Gymnasium space of one observation.
        action_space: The Gymnasium space of one action.
    """

    observation_space: gymnasium.Space
    action_space: gymnasium.Space

    @abc.abstractmethod
    def reset(self, batch_size: int, seed: Seed) -> tuple[Nest, Nest]:
        """Starts `batch_size` episodes, and returns `(state, observation)`."""

    @abc.abstractmethod
    def step(
        self, state: Nest, action: Nest, seed: Seed
    ) -> tuple[Nest, Nest, Tensor, Tensor, Tensor]:
        """Returns `(state, observation, reward, terminated, truncated)`.

        `action` has the dtype of the action space. The last three have shape `[batch_size]`,
        or are one constant for the whole batch.
        """

    def reset_rows(self, needed: Tensor, seed: Seed) -> tuple[Nest, Nest]:
        """Is `reset`, but may return anything in the rows that are not `needed`."""
        return self.reset(needed.shape[0], seed)

    def action_mask(self, state: Nest) -> Tensor | None:
        """Returns `bool[batch_size, choices]`, True where legal, or None if all always are."""
        return None

    def step_info(self, state: Nest) -> dict[str, Tensor]:
        """Returns `[batch_size]` figures of the step that has led to `state`, for `info_keys`."""
        return {}


class LoweredEnv(TensorEnv):
    """A ready XLA program. It cannot change, and an eager call takes seconds to compile.

    Attributes:
        digest: Tells its program from that of any other env.
    """

    digest: str

    @abc.abstractmethod
    def blank_start(self, size: int) -> tuple[Nest, Nest]:
        """Returns zeros in the form of what `reset` returns."""


def inner_envs(env: TensorEnv) -> list[TensorEnv]:
    """Returns the envs that a wrapper, a `Versus` or a mix holds."""
    held = vars(env)
    variants = held.get("variants") if type(env).__module__.startswith("agents_tk.") else None
    found = held.get("env"), held.get("game"), *(variants or ())
    return [x for x in found if isinstance(x, TensorEnv)]


def _has_lowered_part(env: TensorEnv) -> bool:
    return isinstance(env, LoweredEnv) or any(map(_has_lowered_part, inner_envs(env)))


def look_at_start(env: TensorEnv, size: int, read: Callable[[Any], Result]) -> Result:
    """Returns what `read` finds in the result of a `reset`, of which only the form counts."""
    if isinstance(env, LoweredEnv):
        return read(env.blank_start(size))
    found = []

    def look() -> None:
        found.append(read(env.reset(size, tf.constant(make_seed(0)))))

    if _has_lowered_part(env):
        tf.function(look, autograph=False).get_concrete_function()
    else:
        look()
    return found[0]


def standing_for(reward: Tensor, before: Any) -> Tensor:
    """Marks a new reward tensor as made from `before`, which goes on counting in the return.

    As with a Keras mask, the mark is on the tensor. So it passes through any wrapper that hands
    the reward on, and is no part of the state, which is stored.
    """
    own = per_row(own_reward(before), tf.float32)
    # A wrapper that makes a number of an infinity defines the reward.
    reward.agents_tk_own_reward = tf.where(tf.abs(own) < LARGEST_FLOAT, own, reward)
    return reward


def own_reward(reward: Any) -> Any:
    """Returns what the env has paid beneath its reward wrappers, which may be `reward` itself."""
    return getattr(reward, "agents_tk_own_reward", reward)


def per_row(value: Any, dtype: Any) -> Tensor:
    """Casts a reward or a flag, and drops a last axis of size 1, which would broadcast wrongly."""
    tensor = tf.cast(value, dtype)
    return tensor[:, 0] if tensor.shape.rank == 2 and tensor.shape[1] == 1 else tensor
