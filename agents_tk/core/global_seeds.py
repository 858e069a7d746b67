"""Seeding Python's and NumPy's global generators, which many envs draw from.

A command owns its process. Anything else must do this within `restoring_globals`.
"""

import contextlib
import os
import random
from collections.abc import Iterator

import numpy as np

# Each has numbers of its own, so that no draw repeats an earlier one.
IMPORTING, PLAYING, _FORKING, MAKING = range(4)
_keys: list[int] = []
_forks = 0


def seed_globals(seed: int, *stream: int) -> None:
    """Seeds both generators, here and in each process that is forked from now on."""
    global _keys, _forks
    _keys, _forks = [seed, *stream], 0
    words = np.random.SeedSequence(seed, spawn_key=stream).generate_state(8)
    random.seed(words[:4].tobytes())
    np.random.seed(words[4:])


@contextlib.contextmanager
def restoring_globals() -> Iterator[None]:
    """Leaves both generators, and the seeds of later forks, as it has found them."""
    global _keys, _forks
    python, numpy, forking = random.getstate(), np.random.get_state(), (_keys, _forks)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        _keys, _forks = forking


def _count_fork() -> None:
    global _forks
    _forks += 1


def _seed_fork() -> None:
    """Else an `AsyncVectorEnv`'s workers would share NumPy's numbers, and have Python's by luck."""
    if _keys:
        seed_globals(*_keys, _FORKING, _forks)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_seed_fork)
