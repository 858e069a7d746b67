"""Collecting from Ray actors."""

import collections
import contextlib
import itertools
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from agents_tk.collectors import ray_cluster
from agents_tk.collectors.acting import ActingStep
from agents_tk.collectors.base import PolicyOwner
from agents_tk.collectors.player import Gatherer
from agents_tk.collectors.worker import Worker, serialize_setup
from agents_tk.core.tensors import map_nest
from agents_tk.core.types import Logs, Rollout
from agents_tk.envs.source import EnvSource
from agents_tk.envs.wrapping.normalizers import pool
from exporters.formats.wrapper_stack import WrapperStack

MOST_DEATHS_IN_A_ROW = 3
_POLL_SECONDS, _PATIENCE_SECONDS = 0.1, 120


class Job(NamedTuple):
    """One rollout, asked of a worker."""

    worker: int
    version: int
    # Equal to the `end` of the rollout that it goes on from.
    start: int
    end: int


class WorkerCollector(Gatherer):
    """An iteration takes as many rollouts as there are workers: the first to arrive.

    A worker gets the newest weights with each job, and has one job at a time. With a `max_lag` of
    0 the jobs of an iteration begin after the one before. Otherwise they run one iteration ahead,
    and no further, which is the back-pressure.
    """

    def __init__(
        self,
        source: EnvSource,
        owner: PolicyOwner,
        num_envs: int,
        count: int,
        address: str | None,
        max_lag: int,
    ) -> None:
        super().__init__(source, owner, num_envs, count)
        self._address, self._max_lag = address, max_lag
        self._cluster = contextlib.ExitStack()
        self._ray: Any = None
        self._actors: dict[int, Any] = {}
        self._marks = itertools.count()
        self._dropped = self._restarts = 0
        self._lag = 0.0
        ray_cluster.import_ray()

    def attach(self, length: int, acting_step: Callable[[], ActingStep]) -> None:
        """Starts every worker anew."""
        setup = serialize_setup(self.owner, self.source, self.share(length))
        if not self._ray:
            self._ray = self._cluster.enter_context(
                ray_cluster.connected(self._address, self.count)
            )
            if (cpus := self._ray.cluster_resources().get("CPU", 0)) < self.count:
                message = f"{self.count} workers wait for a CPU each. The cluster has {cpus:g}."
                warnings.warn(message, stacklevel=2)
        self._stop_workers(_PATIENCE_SECONDS / 4)
        self._heard_at = time.monotonic()
        self._setup = self._ray.put(setup)
        self._version, self._weights = int(self.owner.iterations.numpy()), None
        self._jobs: dict[Any, Job] = {}
        self._arrived: collections.deque[tuple[Job, Rollout]] = collections.deque()
        self._ends, self._columns = [-1] * self.count, [-1] * self.count
        self._wrappers: dict[int, WrapperStack] = {}
        self._deaths, self.rollouts = [0] * self.count, []
        for number in range(self.count):
            self._launch(number)

    def wait(self, length: int) -> float:
        deadline = time.monotonic() + _POLL_SECONDS
        self._receive(0)
        while True:
            self._assign_jobs()
            if len(self._arrived) >= self.count:
                break
            if (seconds := deadline - time.monotonic()) < 0:
                self._notice_silence()
                return 0
            self._receive(seconds)
        taken = [self._arrived.popleft() for _ in range(self.count)]
        self._lag = float(np.mean([self._version - job.version for job, _ in taken]))
        self.rollouts = self._arrange(taken)
        policy = self.policy
        for wrappers in self._wrappers.values():
            policy.wrappers = policy.wrappers.with_changes(wrappers.changes()).watched()
        if policy.wrappers.moments():
            seen = zip(*(x.moments() for _, x in sorted(self._wrappers.items())), strict=True)
            policy.wrappers = policy.wrappers.with_moments(list(map(pool, seen)))
        self._version, self._weights = self._version + 1, None
        return 1

    def logs(self) -> Logs:
        counts = {"dropped_rollouts": self._dropped, "worker_restarts": self._restarts}
        return {"policy_lag": self._lag, **counts}

    def close(self, error: BaseException | None) -> None:
        """Ends the workers, and any cluster that was started for them."""
        with self._cluster:
            self._stop_workers(2 if error else _PATIENCE_SECONDS / 4)

    def _launch(self, number: int) -> None:
        self._ends[number] = next(self._marks)
        seed = self.owner.seed, self._version, number, self._restarts
        actor = self._ray.remote(num_cpus=1, num_gpus=0, scheduling_strategy="SPREAD")(Worker)
        self._actors[number] = actor.remote(number, self._setup, seed)

    def _stop_workers(self, seconds: float) -> None:
        """Gives the workers this long to end their rollouts, and close their envs."""
        if actors := list(self._actors.values()):
            self._actors = {}
            closing = [actor.close.remote() for actor in actors]
            self._ray.wait(closing, num_returns=len(closing), timeout=seconds)
            for actor in actors:
                self._ray.kill(actor)

    def _assign_jobs(self) -> None:
        wanted = self.count * (2 if self._max_lag else 1) - len(self._jobs) - len(self._arrived)
        idle = self._actors.keys() - {job.worker for job in self._jobs.values()}
        # Those that have waited longest, so that no worker's envs are left out.
        for number in sorted(idle, key=self._ends.__getitem__)[: max(wanted, 0)]:
            version, weights = self.offer()
            job = Job(number, version, self._ends[number], next(self._marks))
            self._ends[number] = job.end
            self._jobs[self._actors[number].play.remote(weights, self.policy.wrappers)] = job

    def offer(self) -> tuple[int, Any]:
        """Returns the version and the weights that the next job goes out with."""
        if self._weights is None:
            self._weights = self._ray.put(list(map(np.array, self.policy.get_weights())))
        return self._version, self._weights

    def _receive(self, seconds: float) -> None:
        ray = self._ray
        if self._jobs and ray.wait(list(self._jobs), timeout=seconds)[0]:
            for answer in ray.wait(list(self._jobs), num_returns=len(self._jobs), timeout=0)[0]:
                job = self._jobs.pop(answer)
                try:
                    rollout, self._wrappers[job.worker] = ray.get(answer)
                    self._arrived.append((job, rollout))
                    self._deaths[job.worker], self._heard_at = 0, time.monotonic()
                except ray.exceptions.RayTaskError as error:
                    raise error.cause from None
                except (
                    ray.exceptions.RayActorError,
                    ray.exceptions.ObjectLostError,
                    ray.exceptions.OutOfMemoryError,
                ) as error:
                    self._replace(job.worker, error)
        fresh = [x for x in self._arrived if self._version - x[0].version <= self._max_lag]
        if len(fresh) < len(self._arrived) and not self._dropped:
            message = f"A slow worker's rollout is over `max_lag`={self._max_lag}, and is dropped."
            warnings.warn(
                f"{message} Raise that if `dropped_rollouts` keeps growing.", stacklevel=2
            )
        self._dropped += len(self._arrived) - len(fresh)
        self._arrived = collections.deque(fresh)

    def _notice_silence(self) -> None:
        if time.monotonic() - self._heard_at > _PATIENCE_SECONDS:
            self._heard_at, busy = (
                time.monotonic(),
                sorted(job.worker for job in self._jobs.values()),
            )
            warnings.warn(
                f"No rollout has come for {_PATIENCE_SECONDS} s. The workers {busy} may be waiting "
                "for a free CPU in the cluster, or their envs may hang.",
                stacklevel=2,
            )

    def _replace(self, number: int, error: Exception) -> None:
        self._deaths[number] += 1
        if self._deaths[number] == MOST_DEATHS_IN_A_ROW:
            raise RuntimeError(
                f"Worker {number} has died {MOST_DEATHS_IN_A_ROW} times with no rollout between. "
                f"Try the env without workers. {error}"
            ) from error
        warnings.warn(f"Worker {number} has died. A new one restarts its envs.", stacklevel=2)
        self._restarts += 1
        self._ray.kill(self._actors[number])
        self._launch(number)

    def _arrange(self, taken: list[tuple[Job, Rollout]]) -> list[Rollout]:
        """Gives each rollout its own worker's columns if it can, where its episodes go on."""
        placed: dict[int, tuple[Job, Rollout]] = {}
        spare = [x for x in taken if placed.setdefault(x[0].worker, x) is not x]
        rollouts = []
        for column in range(self.count):
            job, rollout = placed.get(column) or spare.pop(0)
            if self.owner.replays:
                rollout = _for_replay(rollout, is_broken=job.start != self._columns[column])
            self._columns[column] = job.end
            rollouts.append(rollout)
        return rollouts


def _for_replay(rollout: Rollout, is_broken: bool) -> Rollout:
    """Keeps replay's windows from running on from one worker's episode into another's."""
    data = rollout.transitions
    memory = map_nest(lambda x: (x.T * ~data.step.first.T).T, data.extras)
    first = data.step.first.copy()
    first[0] |= is_broken
    return rollout._replace(
        transitions=data._replace(step=data.step._replace(first=first, memory=memory))
    )
