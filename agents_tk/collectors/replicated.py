"""Collecting under a strategy: each replica plays its own envs, and all get every rollout."""

import contextlib
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from agents_tk.collectors.acting import ActingStep
from agents_tk.collectors.base import PolicyOwner
from agents_tk.collectors.player import Gatherer, Player
from agents_tk.core.types import Rollout
from agents_tk.envs.source import EnvSource

# What a process tells the others before each iteration.
_GOES_ON, _STOPS, _HAS_FAILED = range(3)


class ReplicatedCollector(Gatherer):
    """The processes also agree here on whether training goes on, so that none is left waiting."""

    def __init__(self, source: EnvSource, owner: PolicyOwner, num_envs: int) -> None:
        super().__init__(source, owner, num_envs, owner.replicas.count)
        self._replicas, self._sources, self._verdict = (
            owner.replicas,
            contextlib.ExitStack(),
            _GOES_ON,
        )

    def attach(self, length: int, acting_step: Callable[[], ActingStep]) -> None:
        """Starts the envs of this process anew."""
        self._sources.close()
        self._players: dict[int, Player] = {}
        for number, device in self._replicas.devices.items():
            source = (
                self._sources.enter_context(self.source.again()) if self._players else self.source
            )
            seed = self.owner.seed, int(self.owner.iterations.numpy()), number
            with tf.device(device):
                self._players[number] = Player(self.policy, source, self.share(length), seed)

    def wait(self, length: int) -> float:
        if self._verdict:
            return 0
        own = []
        for number, player in self._players.items():
            with tf.device(self._replicas.devices[number]):
                own.append(player.play())
        answers = self._tell(_GOES_ON)
        if self._verdict == _HAS_FAILED:
            raise ConnectionError("Another process has failed or been interrupted. See its output.")
        if self._verdict:
            return 0
        if len(set(answers)) > 1:
            raise ValueError(
                f"The replicas stand at {answers} env steps. Every process must resume from the "
                "same checkpoint, so keep those in a folder that all can read."
            )
        if len(own) < self.count:
            gathered = self._replicas.gather(list(map(_as_bytes, own)))
            own = [_from_bytes(data, own[0]) for data in gathered]
        self.rollouts = own
        return 1

    def asks_to_stop(self) -> bool:
        return self._verdict == _STOPS

    def close(self, error: BaseException | None) -> None:
        """Tells the other processes, unless they know, or are out of reach."""
        with self._sources, contextlib.suppress(tf.errors.OpError):
            if not (self._verdict or isinstance(error, tf.errors.OpError)):
                self._tell(_HAS_FAILED if error else _STOPS)

    def _tell(self, news: int) -> list[int]:
        """Returns each replica's env steps, which travel with its news."""
        steps = 0 if news else int(self.owner.env_steps.numpy())
        answers = [divmod(answer, 4) for answer in self._replicas.poll(4 * steps + news)]
        self._verdict = max(news for _, news in answers)
        return [steps for steps, _ in answers]


def _as_bytes(rollout: Rollout) -> np.ndarray:
    return np.concatenate([x.reshape(-1).view(np.uint8) for x in tf.nest.flatten(rollout)])


def _from_bytes(data: np.ndarray, like: Rollout) -> Rollout:
    leaves = tf.nest.flatten(like)
    parts = np.split(data, np.cumsum([leaf.nbytes for leaf in leaves])[:-1])
    arrays = [x.view(leaf.dtype).reshape(leaf.shape) for x, leaf in zip(parts, leaves, strict=True)]
    return tf.nest.pack_sequence_as(like, arrays)
