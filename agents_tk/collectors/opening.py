"""The one place that decides what kind of env `fit` has been given, and who plays it."""

import re

import gymnasium
import keras

from agents_tk.collectors.base import Collector, PolicyOwner
from agents_tk.collectors.logged import DatasetCollector
from agents_tk.collectors.outside import OutsideCollector
from agents_tk.collectors.player import local_collector
from agents_tk.collectors.replicated import ReplicatedCollector
from agents_tk.collectors.selfplay import matchmaking
from agents_tk.collectors.workers import WorkerCollector
from agents_tk.core.rules import COUNT_OR_AUTO, OPTIONAL_COUNT, Rule
from agents_tk.envs.adapters.petting_zoo import TurnBased
from agents_tk.envs.processes.stepper import Plan
from agents_tk.envs.source import EnvSource
from agents_tk.envs.tensor_env import TensorEnv

DEFAULT_NUM_ENVS = 16
_NOT_NEGATIVE = Rule(int, at_least=0)


def open_collector(
    owner: PolicyOwner,
    source: EnvSource,
    callbacks: list[keras.callbacks.Callback],
    previous: Collector | None,
    num_envs: int | None,
    last_num_envs: int | None,
    steps: int = 0,
    processes: int | str = 1,
    workers: int = 0,
    ray_address: str | None = None,
    max_lag: int = 0,
) -> Collector:
    """Reads the arguments of `fit`. Nothing starts yet. Self-play adds to `callbacks`."""
    source.expect(owner.spec)
    owner.require_playable(source)
    workers = _NOT_NEGATIVE.check("workers", workers)
    max_lag = _NOT_NEGATIVE.check("max_lag", max_lag) * owner.tolerates_lag
    if source.is_logged:
        return _from_dataset(
            owner, source, bool(num_envs or workers or processes not in (1, "auto"))
        )
    _require_shareable(owner, source, workers, ray_address)
    is_shared = bool(workers or owner.replicas.strategy)
    plan = Plan(COUNT_OR_AUTO.check("processes", processes), steps)
    _require_forkable(source, plan, is_shared)
    matchmaking.arrange(owner, source, callbacks, previous.source if previous else None, is_shared)
    num_envs = _count_envs(source, workers or owner.replicas.count, num_envs, last_num_envs)
    if workers:
        return WorkerCollector(source, owner, num_envs, workers, ray_address, max_lag)
    if is_shared:
        return ReplicatedCollector(source, owner, num_envs)
    if exchange := source.exchange():
        return OutsideCollector(source, owner, exchange)
    return local_collector(source, owner.policy, num_envs, owner, plan)


def _from_dataset(owner: PolicyOwner, source: EnvSource, has_env_options: bool) -> Collector:
    if not owner.learns_from_logs:
        raise ValueError(
            f"{type(owner).__name__} learns only from its own play, and {source.name} is a "
            "dataset. Use NeuralBandit or LinearBandit, or for episodes IQL or DQN."
        )
    if has_env_options or owner.replicas.strategy:
        raise ValueError(
            "A dataset has no envs to share out. Leave out `num_envs`, `processes`, `workers` and "
            "any strategy."
        )
    source.wrappers = owner.policy.wrappers  # Its rows are in the units that the agent takes.
    return DatasetCollector(source, owner)


def _require_forkable(source: EnvSource, plan: Plan, is_shared: bool) -> None:
    if plan.processes in (1, "auto"):
        return
    if is_shared:
        problem = "workers or replicas already share out the envs. Leave `processes` out"
    elif isinstance(source.env, TensorEnv):
        problem = f"{source.name} is compiled into the training program. Leave `processes` out"
        if source.twin_of in gymnasium.registry:
            problem += f', or give "gymnasium:{source.twin_of}"'
    elif source.has_own_count:
        problem = f"this {source.name} cannot be shared out. Give an id, or a function for one env"
    elif isinstance(source.env.unwrapped, TurnBased):
        problem = "the agent itself plays this env's other seats. Leave `processes` out"
    else:
        return
    raise ValueError(f"`processes` is {plan.processes}, but {problem}.")


def _require_shareable(
    owner: PolicyOwner, source: EnvSource, workers: int, address: str | None
) -> None:
    if address is not None and not (workers and re.fullmatch(r"auto|[^\s/]+:[0-9]+", str(address))):
        raise ValueError(
            f'`ray_address` is HOST:PORT or "auto", and needs `workers`. Received: {address!r}'
        )
    replicas = owner.replicas
    if workers and replicas.strategy:
        raise ValueError(
            "Under a strategy the replicas share out the envs, so leave `workers` out."
        )
    needs_more = workers or len(replicas.devices) > 1 or (replicas.strategy and source.is_outside)
    if needs_more and not source.can_be_made_again:
        who = "worker" if workers else "replica"
        raise ValueError(
            f"Each {who} makes envs of its own, so give an id or a function that makes one, and "
            f"not {source.name} itself."
        )


def _count_envs(source: EnvSource, players: int, num_envs: int | None, last: int | None) -> int:
    """Returns how many envs there are in all. Each player has as many as the next."""
    num_envs = OPTIONAL_COUNT.check("num_envs", num_envs)
    if num_envs and num_envs % players:
        raise ValueError(
            f"`num_envs` is {num_envs}, which {players} workers or replicas cannot share evenly. "
            f"Make it a multiple of {players}."
        )
    default = -(-(last or DEFAULT_NUM_ENVS) // players)
    return players * source.count(num_envs and num_envs // players, default)
