"""Stacking the latest observations, with the earlier ones as explicit state."""

import numpy as np
import tensorflow as tf

from agents_tk.core.tensors import map_nest, merge_axes, scan, select
from agents_tk.core.types import FRAMES, Nest, Tensor, TimeStep
from agents_tk.networks.images import find_layout, has_channels_first
from exporters.formats.specs import ArraySpec

# 0 until an episode's first observation has filled the frames, which may truly be zeros.
HAS_FRAMES = "has_frames"


class FrameStacker:
    """Makes stacks, whose arrays are `[B, count, ...]` with the oldest frame first.

    An episode starts with copies of its first observation. Frames stay raw, so that stored ones do
    not go stale as the statistics move.

    Args:
        observation: The spec of what is stacked.
        count: The frames in a stack.
        image_layout: The setting of that name.

    Attributes:
        state_spec: Its part of a policy's state.
    """

    def __init__(self, observation: Nest, count: int, image_layout: str) -> None:
        self.count, self._observation, self._image_layout = count, observation, image_layout
        self.state_spec = {
            FRAMES: map_nest(self._earlier_spec, observation),
            HAS_FRAMES: ArraySpec((), "float32", 0, 1),
        }

    def push(self, step: TimeStep, state: Nest) -> tuple[Nest, Nest]:
        """Returns the stack that a `[B]` step ends, and the state after it."""
        frames, has_frames = state[FRAMES], state[HAS_FRAMES]
        if step.memory:
            frames = select(step.first, step.memory[FRAMES], frames)
        has_frames = tf.where(
            step.first, step.memory[HAS_FRAMES] if step.memory else 0.0, has_frames
        )

        def append(earlier: Tensor, newest: Tensor) -> Tensor:
            # LiteRT and ONNX cannot select among narrow types.
            wide = tf.int32 if earlier.dtype.size < 4 else earlier.dtype
            newest = tf.cast(newest, wide)[:, None]
            filled = select(has_frames > 0.5, tf.cast(earlier, wide), newest)
            return tf.cast(tf.concat([filled, newest], axis=1), earlier.dtype)

        stack = map_nest(append, frames, step.observation)
        return stack, state_of_frames(map_nest(lambda x: x[:, 1:], stack))

    def unroll(self, steps: TimeStep, state: Nest, real: Tensor | None) -> tuple[Nest, Nest]:
        """Is `push` over `[T, B]` steps, and returns `[T * B]` rows. See `Policy.unroll`."""

        def advance(state: Nest, row: tuple[TimeStep, Nest]) -> tuple[Nest, Nest]:
            stack, after = self.push(row[0], state)
            state = after if real is None else select(row[1], after, state)
            return state, (stack, state)

        state = {name: state[name] for name in self.state_spec}
        rows = steps._replace(action_mask=()), () if real is None else real
        if steps.first.shape[0] == 1:  # As in every update without `recurrent`. It needs no loop.
            return advance(state, merge_axes(rows))[1]
        return merge_axes(scan(advance, state, rows, differentiable=False)[1])

    def join(self, stack: Nest) -> Nest:
        """Concatenates the frames for a user's layer: along channels, or else the first axis."""
        return map_nest(self._joined, self._observation, stack)

    def _joined(self, spec: ArraySpec, frames: Tensor) -> Tensor:
        shape = spec.shape
        if len(shape) == 2 and find_layout(spec, self._image_layout):
            return tf.transpose(frames, [0, 2, 3, 1])
        if len(shape) == 3 and not has_channels_first(shape, self._image_layout):
            moved = tf.transpose(frames, [0, 2, 3, 1, 4])
            return tf.reshape(moved, (-1, *shape[:2], self.count * shape[2]))
        return tf.reshape(frames, (-1, self.count * shape[0], *shape[1:])) if shape else frames

    def _earlier_spec(self, leaf: ArraySpec) -> ArraySpec:
        """Only categories are held to bounds, which take in the zeros that a state starts as."""
        shape = self.count - 1, *leaf.shape
        if not leaf.categorical:
            return ArraySpec(shape, leaf.dtype)
        low, high = np.minimum(leaf.minimum, 0), np.maximum(leaf.maximum, 0)
        return ArraySpec(shape, leaf.dtype, low, high, categorical=True)


def state_of_frames(frames: Nest) -> Nest:
    """Returns the state that holds these `[B, count - 1, ...]` frames."""
    return {FRAMES: frames, HAS_FRAMES: tf.ones(tf.shape(tf.nest.flatten(frames)[0])[:1])}
