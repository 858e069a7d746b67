"""Choosing who plays the envs, if not the learner's own program: workers, or replicas."""

import re
from typing import Any

from agents_tk.collectors.shards import Shards
from agents_tk.collectors.workers import Workers
from agents_tk.core.rules import Rule
from agents_tk.envs.source import EnvLike, EnvSource

_NOT_NEGATIVE = Rule(int, at_least=0)


def choose(agent: Any, source: EnvSource, env: EnvLike, options: Any) -> Shards | Workers | None:
    """Reads the arguments of `fit`. Nothing starts yet."""
    workers = _NOT_NEGATIVE.check("workers", options.workers)
    max_lag = _NOT_NEGATIVE.check("max_lag", options.max_lag) * agent.tolerates_lag
    address = options.ray_address
    if address is not None and not (workers and re.fullmatch(r"auto|[^\s/]+:[0-9]+", str(address))):
        raise ValueError(
            f'`ray_address` is HOST:PORT or "auto", and needs `workers`. Received: {address!r}'
        )
    replicas = agent.replicas
    if workers and replicas.strategy:
        raise ValueError(
            "Under a strategy the replicas share out the envs, so leave `workers` out."
        )
    if (
        workers or len(replicas.devices) > 1 or (replicas.strategy and source.is_outside)
    ) and not source.can_be_made_again:
        who = "worker" if workers else "replica"
        raise ValueError(
            f"Each {who} makes envs of its own, so give an id or a function that makes one, and "
            f"not {source.name} itself."
        )
    if workers:
        return Workers(workers, env, address, max_lag)
    return Shards(replicas, source) if replicas.strategy else None


def count_envs(source: EnvSource, num_envs: int | None, default: int) -> int:
    """Returns how many envs there are in all. Each member of the crew has as many as the next."""
    members = source.crew.count if source.crew else 1
    if num_envs and num_envs % members:
        raise ValueError(
            f"`num_envs` is {num_envs}, which {members} workers or replicas cannot share evenly. "
            f"Make it a multiple of {members}."
        )
    return members * source.count(num_envs and num_envs // members, -(-default // members))
