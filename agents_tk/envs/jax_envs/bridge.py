"""A lowered JAX env as a `TensorEnv`. It holds only data, and needs no JAX to run."""

from collections.abc import Sequence

import gymnasium
import tensorflow as tf

from agents_tk.core.randomness import derive
from agents_tk.core.types import Nest, Seed, Tensor
from agents_tk.envs.game import Game
from agents_tk.envs.tensor_env import TensorEnv
from exporters.formats.specs import pack
from exporters.runtime.internals import call_stablehlo


class LoweredFunction:
    """A StableHLO program over a batch of any size.

    Args:
        module: The program, as JAX has serialised it.
        version: That of its calling convention.
        inputs: The spec of each flat argument, without the batch axis.
        used: The places of those that the program takes.
        outputs: A nest of such specs.
    """

    def __init__(
        self,
        module: bytes,
        version: int,
        inputs: Sequence[tf.TensorSpec],
        used: Sequence[int],
        outputs: Nest,
    ) -> None:
        self.module, self.version, self.inputs = module, version, inputs
        self._used, self._outputs = used, outputs

    def __call__(self, *arguments: Nest) -> Nest:
        pairs = zip(tf.nest.flatten(arguments), self.inputs, strict=True)
        tensors = [tf.cast(x, spec.dtype) for x, spec in pairs]
        size = tensors[0].shape[0]
        outputs = [tf.TensorSpec((size, *x.shape), x.dtype) for x in tf.nest.flatten(self._outputs)]
        used = [tensors[place] for place in self._used]
        return pack(self._outputs, call_stablehlo(self.module, self.version, used, outputs))


def row_keys(size: Tensor | int, seed: Seed) -> Tensor:
    """Returns a raw JAX key for each env. Our hash costs less than JAX's own `split`."""
    return tf.bitcast(derive(seed, tf.range(size)[:, None]), tf.uint32)


class JaxEnv(TensorEnv):
    """What `from_jax` returns. Its state is that of a `FlatEnv`, for a batch.

    Attributes:
        max_episode_steps: The most steps in an episode, if that is known.
        digest: Tells its programs from those of any other env.
    """

    is_lowered = True

    def __init__(
        self,
        reset: LoweredFunction,
        step: LoweredFunction,
        observation_space: gymnasium.Space,
        action_space: gymnasium.Space,
        max_episode_steps: int | None,
        digest: str,
    ) -> None:
        self._reset, self._step = reset, step
        self.observation_space, self.action_space = observation_space, action_space
        self.max_episode_steps, self.digest = max_episode_steps, digest

    def reset(self, batch_size: int, seed: Seed) -> tuple[Nest, Nest]:
        return self._reset(row_keys(batch_size, seed))

    def step(
        self, state: Nest, action: Nest, seed: Seed
    ) -> tuple[Nest, Nest, Tensor, Tensor, Tensor]:
        first = tf.nest.flatten(state)[0]
        return self._step(state, action, row_keys(first.shape[0] or tf.shape(first)[0], seed))

    def action_mask(self, state: Nest) -> Tensor | None:
        return state.get("mask")

    def step_info(self, state: Nest) -> dict[str, Tensor]:
        return state["info"]


class JaxGame(JaxEnv, Game):
    """One for two players."""

    def player(self, state: Nest) -> Tensor:
        return state["player"]
