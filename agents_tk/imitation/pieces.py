"""Demonstrations as shuffled batches of equal pieces, each with the memory that it starts from."""

import math
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from agents_tk.core.tensors import map_nest
from agents_tk.core.types import Nest, Tensor, TimeStep
from agents_tk.networks.frame_stack import state_of_frames
from agents_tk.policies.base import Policy, zeros
from agents_tk.recordings.demonstrations import Demonstration


class Batch(NamedTuple):
    """`[T, B]` steps. Without memory T is 1."""

    steps: TimeStep
    actions: Nest  # In the env's units.
    weight: Tensor  # 0 for padding.
    state: Nest  # `[B]`.


class Pieces:
    """Cuts episodes into pieces of `length` steps. They stay in host memory, in their own dtypes.

    Attributes:
        rows: All the steps, end to end.
    """

    def __init__(self, episodes: list[Demonstration], policy: Policy, length: int) -> None:
        self.rows: Demonstration = map_nest(lambda *parts: np.concatenate(parts), *episodes)
        sizes = np.array([len(episode.steps.first) for episode in episodes])
        self._length = length
        counts = -(-sizes // self._length)
        # How many pieces of its episode come before each.
        self._places = np.concatenate([np.arange(count) for count in counts])
        self._ends = np.repeat(sizes.cumsum(), counts)
        self._starts = self._ends - np.repeat(sizes, counts) + self._places * self._length
        self._policy = policy
        # Stacked frames are not kept for each piece, since `rows` has them.
        stacked = policy.stacker.state_spec if policy.stacker else ()
        kept = {name: x for name, x in dict(policy.spec.state).items() if name not in stacked}
        self._states = map_nest(np.array, zeros(kept, len(self._places)))

    def __len__(self) -> int:
        return len(self._places)

    def batches(self, size: int, seed: int | None) -> keras.utils.PyDataset:
        """Returns batches of this many pieces: with a seed, in a new order each epoch."""
        return _Batches(self, size, seed)

    def take(self, numbers: np.ndarray, size: int) -> Batch:
        """Returns these pieces, padded to `size` of them."""
        padded = np.resize(numbers, size)
        rows = self._starts[padded] + np.arange(self._length)[:, None]
        is_real = (rows < self._ends[padded]) & (np.arange(size) < len(numbers))
        rows = np.minimum(rows, self._ends[padded] - 1)
        steps, actions = map_nest(lambda x: x[rows], self.rows)
        states = map_nest(lambda x: x[padded], self._states) | self._frames_before(padded)
        return Batch(steps, actions, is_real.astype(np.float32), states or ())

    def refresh_memory(self, last_state: Any, size: int) -> None:
        """Replays each episode. `last_state` gives the memory after a batch of this size."""
        for place in range(1, self._places.max() + 1):
            later = np.flatnonzero(self._places == place)
            for numbers in np.split(later, range(size, len(later), size)):
                after = last_state(self.take(numbers - 1, size))
                for name, kept in self._states.items():
                    kept[numbers] = after[name][: len(numbers)]

    def _frames_before(self, numbers: np.ndarray) -> Nest:
        if not (stacker := self._policy.stacker):
            return {}
        steps_before = self._places[numbers, None] * self._length
        back = np.minimum(np.arange(stacker.count - 1, 0, -1), steps_before)
        seen = self._policy.without_hidden(self.rows.steps.observation)
        frames = map_nest(lambda x: x[self._starts[numbers, None] - back], seen)
        return map_nest(np.asarray, state_of_frames(frames))


class _Batches(keras.utils.PyDataset):
    def __init__(self, pieces: Pieces, size: int, seed: int | None) -> None:
        super().__init__()
        self.pieces, self.size, self._order = pieces, size, np.arange(len(pieces))
        self._generator = None if seed is None else np.random.default_rng(seed)

    def __len__(self) -> int:
        return math.ceil(len(self._order) / self.size)

    def __getitem__(self, index: int) -> tuple[Nest]:
        # Flat, since Keras cannot describe a nest with empty parts.
        batch = self.pieces.take(self._order[index * self.size :][: self.size], self.size)
        return (tuple(tf.nest.flatten(batch)),)

    def on_epoch_begin(self) -> None:
        if self._generator:
            self._generator.shuffle(self._order)
