"""A lowered JAX env as a `TensorEnv`. It holds only data, and needs no JAX to run."""

from collections.abc import Sequence

import gymnasium
import tensorflow as tf

from agents_tk.core.randomness import derive
from agents_tk.core.tensors import map_nest, repeat_while, select
from agents_tk.core.types import Nest, Seed, Tensor
from agents_tk.envs.game import Game
from agents_tk.envs.tensor_env import LoweredEnv
from exporters.formats.specs import pack
from exporters.runtime.devices import has_gpu
from exporters.runtime.internals import call_stablehlo

# The size of the program from which a reset counts as costly, as that of a robot or a puzzle is.
_COSTLY_BYTES = 30_000
# One row in so many is reset at a time.
_SHARE = 8


class LoweredFunction:
    """A StableHLO program over a batch of any size.

    Args:
        module: The program, as JAX has serialised it.
        version: That of its calling convention.
        inputs: The spec of each flat argument, without the batch axis.
        used: The places of those that the program takes.
        outputs: A nest of such specs.
        has_chance: Whether any output depends on the key.
    """

    def __init__(
        self,
        module: bytes,
        version: int,
        inputs: Sequence[tf.TensorSpec],
        used: Sequence[int],
        outputs: Nest,
        has_chance: bool,
    ) -> None:
        self.module, self.version, self.inputs = module, version, inputs
        self._used, self._outputs, self.has_chance = used, outputs, has_chance

    def __call__(self, *arguments: Nest) -> Nest:
        pairs = zip(tf.nest.flatten(arguments), self.inputs, strict=True)
        tensors = [tf.cast(x, spec.dtype) for x, spec in pairs]
        size = tensors[0].shape[0]
        outputs = [tf.TensorSpec((size, *x.shape), x.dtype) for x in tf.nest.flatten(self._outputs)]
        used = [tensors[place] for place in self._used]
        return pack(self._outputs, call_stablehlo(self.module, self.version, used, outputs))

    def zeros(self, size: int) -> Nest:
        """Returns outputs for a batch, with nothing computed."""
        return map_nest(lambda x: tf.zeros((size, *x.shape), x.dtype), self._outputs)


def keys_for(rows: Tensor, seed: Seed) -> Tensor:
    """Returns a raw JAX key for each of these envs. Our hash costs less than JAX's own `split`."""
    return tf.bitcast(derive(seed, rows[:, None]), tf.uint32)


class JaxEnv(LoweredEnv):
    """What `from_jax` returns. Its state is that of a `FlatEnv`, for a batch.

    Attributes:
        max_episode_steps: The most steps in an episode, if that is known.
    """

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
        return self._reset(keys_for(tf.range(batch_size), seed))

    def reset_rows(self, needed: Tensor, seed: Seed) -> tuple[Nest, Nest]:
        """Where a reset is costly, a CPU works out only a few at a time. They come out the same."""
        size = needed.shape[0]
        if has_gpu() or len(self._reset.module) < _COSTLY_BYTES or size < _SHARE:
            return self.reset(size, seed)

        def serve(progress: tuple[Tensor, Nest]) -> tuple[Tensor, Nest]:
            waiting, starts = progress
            place, count = tf.cumsum(tf.cast(waiting, tf.int32)), size // _SHARE
            fresh = self._reset(keys_for(tf.searchsorted(place, tf.range(count) + 1), seed))
            own = tf.clip_by_value(place - 1, 0, count - 1)
            served = waiting & (place <= count)
            in_place = map_nest(lambda x: tf.gather(x, own), fresh)
            return waiting & ~served, select(served, in_place, starts)

        first = needed, self.blank_start(size)
        _, starts = repeat_while(lambda progress: tf.reduce_any(progress[0]), serve, first)
        return starts

    def blank_start(self, size: int) -> tuple[Nest, Nest]:
        return self._reset.zeros(size)

    def step(
        self, state: Nest, action: Nest, seed: Seed
    ) -> tuple[Nest, Nest, Tensor, Tensor, Tensor]:
        first = tf.nest.flatten(action)[0]
        rows = tf.range(first.shape[0] or tf.shape(first)[0])
        # A search is quicker where it can see that the seed plays no part.
        return self._step(state, action, keys_for(rows, seed if self._step.has_chance else (0, 0)))

    def action_mask(self, state: Nest) -> Tensor | None:
        return state.get("mask")

    def step_info(self, state: Nest) -> dict[str, Tensor]:
        return state["info"]


class JaxGame(JaxEnv, Game):
    """One for two players."""

    def player(self, state: Nest) -> Tensor:
        return state["player"]
