"""The replicas of the `tf.distribute` strategy that an agent was built under.

They share out the envs, and the gradients of each minibatch. Every process holds all the rollouts
and does the rest alike, which keeps statistics and replay in step with no traffic.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.core.tensors import map_nest
from agents_tk.core.types import Nest, Tensor

_KINDS = tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy


class Replicas:
    """Those of the present strategy. With none there is one, and `strategy` is None.

    Attributes:
        count: How many there are in all processes.
        devices: The device of each in this process, by its number.
        is_chief: Whether this is the process that writes files.
    """

    def __init__(self) -> None:
        self.strategy = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
        self.count, self.is_chief = 1, True
        self.devices: dict[int, str] = {}
        if strategy := self.strategy:
            if not isinstance(strategy, _KINDS):
                names = " or ".join(
                    f"tf.distribute.{x}MirroredStrategy" for x in ("", "MultiWorker")
                )
                raise ValueError(f"Build the agent under {names}, not {type(strategy).__name__}.")
            self.count, self.is_chief = (
                strategy.num_replicas_in_sync,
                strategy.extended.should_checkpoint,
            )
            numbers = strategy.experimental_local_results(
                tf.function(lambda: strategy.run(_own_number), autograph=False)()
            )
            self.devices = dict(
                zip(map(int, numbers), strategy.extended.worker_devices, strict=True)
            )

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Returns the context in which new variables are mirrored."""
        return self.strategy.scope() if self.strategy else contextlib.nullcontext()

    def gather(self, own: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns every replica's vector, given those of this process. All must call it at once."""
        if len(own) == self.count:
            return list(own)
        assert self.strategy is not None
        # Collectives take few dtypes, so the bytes travel as int32.
        padded = {
            number: np.pad(x.view(np.uint8), (0, -x.nbytes % 4)).view(np.int32)[None]
            for number, x in zip(self.devices, own, strict=True)
        }
        values = self.strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(padded[context.replica_id_in_sync_group])
        )
        rows = self.strategy.gather(values, axis=0).numpy()
        return [row.view(np.uint8)[: own[0].nbytes].view(own[0].dtype) for row in rows]

    def poll(self, number: int) -> list[int]:
        """Returns each replica's answer, where those of this process give `number`."""
        return [int(x[0]) for x in self.gather([np.array([number])] * (len(self.devices) or 1))]

    def average(
        self, function: Callable[..., tuple[Nest, Nest]], data: Any, *more: Tensor
    ) -> tuple[Nest, Nest]:
        """Runs `function(part, number, *more)` on each replica's part of the data.

        `data.part(number, count)` returns that part's share of the whole, and the part. The
        function returns means, which are averaged, and `[T, B]` rows, which are joined.
        """
        assert self.strategy is not None
        layout: list[Nest] = []

        def on_replica() -> Tensor:
            share, part = data.part(number := _own_number(), self.count)
            means, rows = function(part, number, *more)
            place = tf.one_hot(number, self.count)[:, None]
            rows = map_nest(lambda x: tf.reshape(x[:, None] * place, (x.shape[0], -1)), rows)
            layout.append(terms := (map_nest(lambda x: tf.cast(share, x.dtype) * x, means), rows))
            # One reduction for all, since each costs a round trip.
            return tf.concat(
                [tf.reshape(tf.cast(x, tf.float32), [-1]) for x in tf.nest.flatten(terms)], 0
            )

        total = self.strategy.reduce("SUM", self.strategy.run(on_replica), axis=None)
        leaves = tf.nest.flatten(layout[0])
        parts = tf.split(total, [x.shape.num_elements() for x in leaves])
        sums = [
            tf.cast(tf.reshape(x, like.shape), like.dtype)
            for x, like in zip(parts, leaves, strict=True)
        ]
        return tf.nest.pack_sequence_as(layout[0], sums)


def part_of(nest: Nest, axis: int, number: Tensor, count: int) -> Nest:
    """Returns one of `count` equal slices of an axis."""

    def cut(whole: Tensor) -> Tensor:
        shape = (*whole.shape[:axis], count, whole.shape[axis] // count, *whole.shape[axis + 1 :])
        return tf.gather(tf.reshape(whole, shape), number, axis=axis)

    return map_nest(cut, nest)


def _own_number() -> Tensor:
    return tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int32)
