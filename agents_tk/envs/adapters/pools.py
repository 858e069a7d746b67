"""The vector envs of EnvPool and ale-py, which step in C++ threads."""

import contextlib
from collections.abc import Iterator
from typing import Any

from gymnasium.vector import VectorEnv

from agents_tk.envs.wrapping.unwrapping import peel


def is_envpool(env: VectorEnv) -> bool:
    """Whether it takes its seed only as it is made."""
    return hasattr(getattr(env.unwrapped, "spec", None), "gen_config")


def require_synchronous(env: VectorEnv) -> None:
    """Raises if a step would answer for whichever envs are ready first."""
    inner: Any = env.unwrapped
    is_partial = hasattr(inner, "ale") and getattr(inner, "batch_size", env.num_envs) < env.num_envs
    if is_partial or getattr(inner, "is_async", False):
        raise ValueError(
            f"This {'ale-py vector env' if is_partial else 'EnvPool'} answers for only some of its "
            "envs in each step. Make it without `batch_size`."
        )


@contextlib.contextmanager
def reseeded(env: VectorEnv, seed: int) -> Iterator[VectorEnv]:
    """Yields an EnvPool's like, inside the same wrappers, whose env `i` has the seed `seed + i`."""
    layers, pool = peel(env)
    config = pool.spec.config._replace(seed=seed % (2**31 - pool.num_envs), env_seed=[])
    with contextlib.closing(type(pool)(type(pool.spec)(config))) as fresh:
        if not layers:
            yield fresh
            return
        layers[-1].env = fresh
        try:
            yield env
        finally:
            layers[-1].env = pool
