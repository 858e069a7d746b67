"""The protocol for envs written in TensorFlow ops."""

import abc

import gymnasium

from agents_tk.types import Nest, Seed, Tensor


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
        or are one Python value for the whole batch.
        """

    def action_mask(self, state: Nest) -> Tensor | None:
        """Returns `bool[batch_size, choices]`, True where legal, or None if all always are."""
        return None
