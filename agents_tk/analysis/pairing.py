"""Having several policies meet the same episodes, even in an env that its seed does not fix."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from agents_tk.analysis.episodes import EpisodePlayer
from agents_tk.core.global_seeds import MAKING, PLAYING, restoring_globals, seed_globals
from agents_tk.envs.figures import InfoKeys
from agents_tk.envs.source import EnvLike, EnvSource
from agents_tk.training import baselines
from agents_tk.training.evaluation import follows_seed, open_for

_TRIAL_STEPS = 200


class Pairing:
    """An env may keep its place in a list of scenarios, or draw a world of its own as it is made.

    So each policy gets a new env if new ones play alike. Otherwise all share one, if it repeats.

    Attributes:
        first: The env as it was first opened.
    """

    def __init__(self, first: EnvSource, seed: int) -> None:
        self.first, self._seed = first, seed
        self._is_shared = True
        self._trial: list[np.ndarray] | None = None
        if follows_seed(first):
            return
        trial = self._play(first)
        if first.can_be_made_again:
            seed_globals(seed, MAKING)
            with first.again() as other:
                self._is_shared = not _are_equal(trial, self._play(other))
            if self._is_shared and not _are_equal(trial, self._play(first)):
                self._is_shared = False
                warnings.warn(
                    f"{first.name} does not follow its seed, so each policy meets other episodes, "
                    "and the intervals are wider. Have it draw from `self.np_random`.",
                    stacklevel=2,
                )
        self._trial = trial if self._is_shared else None
        self._require_same_trial()

    @contextlib.contextmanager
    def source_for(self, policy: Any) -> Iterator[EnvSource]:
        """Yields the env that a policy is to play."""
        seed_globals(self._seed, MAKING)
        if self._is_shared:
            yield self.first
            self._require_same_trial()
        else:
            with open_for(policy, self.first.given, self.first.info_keys) as source:
                yield source

    def seed_play(self) -> None:
        """Call this just before the episodes."""
        seed_globals(self._seed, PLAYING)

    def _play(self, source: EnvSource) -> list[np.ndarray]:
        self.seed_play()
        player = EpisodePlayer(baselines.RANDOM, source, self._seed)
        return tf.nest.flatten(player.play(self._seed, _TRIAL_STEPS))

    def _require_same_trial(self) -> None:
        if self._trial and not _are_equal(self._trial, self._play(self.first)):
            raise ValueError(
                f"{self.first.name} plays another episode when it is reset with the same seed, so "
                "the policies would not meet the same ones. Give its class, or a function that "
                "makes the same env each time."
            )


@contextlib.contextmanager
def same_episodes(env: EnvLike, keys: InfoKeys, seed: int) -> Iterator[Pairing]:
    """Opens an env. Afterwards Python's and NumPy's global generators are as they were."""
    with restoring_globals():
        seed_globals(seed, MAKING)
        with EnvSource(env, info_keys=keys) as first:
            yield Pairing(first, seed)


def _are_equal(one: list[np.ndarray], other: list[np.ndarray]) -> bool:
    return all(map(np.array_equal, one, other))
