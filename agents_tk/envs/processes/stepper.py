"""Deciding whether forks take a share of a batch's envs, from how long its steps take."""

import contextlib
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from agents_tk.core.types import Nest, Outcome
from agents_tk.envs.batches.batch import EnvBatch
from agents_tk.envs.batches.env_list import EnvList
from agents_tk.envs.processes import forks, rewinding
from agents_tk.envs.processes.split_batch import SplitBatch
from agents_tk.envs.source import EnvSource

# How long "auto" times the envs in this process, and then in all. A fork may start on its parent's
# core, and the system takes a while to move it.
MEASURING_SECONDS, REVIEWING_SECONDS = 0.1, 1.5
# It forks for at least this much stepping, and gives each process at least this much in a step.
WORTH_FORKING_SECONDS, LEAST_SHARE_SECONDS = 1.5, 50e-6
# It keeps the forks if a step then takes this much of the time, or less.
PAYING = 0.9
# A fork has hung if its first step takes this long, and a hundred times what one took here.
PATIENCE_SECONDS = 10
_INSTEAD = (
    "so they all run in this process. For more cores, give `fit` a Gymnasium `AsyncVectorEnv`, or "
    "`workers`."
)


class Plan(NamedTuple):
    """The `processes` that `fit` was given, and the env steps that it will take."""

    processes: int | str = 1
    steps: int = 0

    def cores(self) -> int:
        """Returns how many the envs may use."""
        return _cores() if isinstance(self.processes, str) else self.processes

    def may_fork(self, source: EnvSource) -> bool:
        """Whether that is asked for, or left to be measured."""
        if self.processes != "auto":
            return self.processes != 1
        return sys.platform == "linux" and source.is_installed and not source.env.render_mode

    def helpers(self, source: EnvSource) -> set[Any]:
        """Returns this process's threads and children, if it matters. A fork has none of them."""
        if not self.may_fork(source):
            return set()
        return {*threading.enumerate(), *psutil.Process().children()}


ALONE = Plan()


class Stepper:
    """Steps a batch, at first in this process.

    Attributes:
        step: As `EnvBatch.step`. It changes as the decision is made, so look it up each time.
    """

    def __init__(self, batch: EnvBatch, source: EnvSource, plan: Plan, has_helpers: bool) -> None:
        self._source, self._plan = source, plan
        self._is_auto = plan.processes == "auto"
        self._split: SplitBatch | None = None
        self.step: Callable[[Nest], Outcome] = batch.step
        if not (isinstance(batch, EnvList) and batch.num_envs > 1 and plan.may_fork(source)):
            return
        self._batch = batch
        if sys.platform != "linux":
            self._stay("Only Linux can fork the envs safely")
        elif has_helpers:
            self._stay("The envs have started threads or processes, which a fork would lack")
        else:
            self._measure(batch.step, MEASURING_SECONDS, self._decide)

    @contextlib.contextmanager
    def rollout(self) -> Iterator[None]:
        """Step inside this. Outside it, the batch's figures and wrappers speak for all its envs."""
        if self._split:
            self._split.begin_rollout()
        yield
        if self._split:
            self._split.end_rollout()

    def close(self, goes_on: bool) -> Callable[[], bool] | None:
        """Ends any forks. If the episodes may go on, returns their `SplitBatch.lag`."""
        split, self._split = self._split, None
        if not split:
            return None
        self._source.note_closed(split.away)
        with contextlib.closing(split):
            with contextlib.suppress(Exception):  # A fork may have died since its last step.
                if goes_on:
                    return split.lag()
            return lambda: False

    def abandon(self) -> None:
        """Ends any forks, and forgets what they have played."""
        split, self._split = self._split, None
        if split:
            split.abandon()

    def _measure(
        self, step: Callable[[Nest], Outcome], duration: float, then: Callable[[float], None]
    ) -> None:
        """Times the steps for so many seconds, and passes their mean on."""
        seconds: list[float] = []
        total = 0.0

        def timed(action: Nest) -> Outcome:
            nonlocal total
            started = time.perf_counter()
            outcome = step(action)
            seconds.append(time.perf_counter() - started)
            total += seconds[-1]
            if not self._is_auto or (total > duration and len(seconds) > 3):
                # The first steps are slow, and in a fork they copy the pages that they touch.
                later = seconds[len(seconds) // 2 :]
                self.step = step
                then(sum(later) / len(later))
            return outcome

        self.step = timed

    def _decide(self, seconds: float) -> None:
        batch, count = self._batch, self._plan.cores()
        self._alone_seconds, self._patience = seconds, PATIENCE_SECONDS + 100 * seconds
        if self._is_auto:
            count = min(count, int(seconds / LEAST_SHARE_SECONDS))
            if count < 2 or seconds * self._plan.steps / batch.num_envs < WORTH_FORKING_SECONDS:
                return
            env_seconds = seconds / batch.num_envs
            if not rewinding.is_self_contained(batch.envs[-1], env_seconds, self._patience):
                return
        self._count, self.step = min(count, batch.num_envs), self._fork

    def _fork(self, action: Nest) -> Outcome:
        files = [sys.stdout, sys.stderr] if self._is_auto else forks.open_files()
        try:
            self._split = split = SplitBatch(self._batch, self._count, action, files)
        except OSError as error:
            self._stay(f"The envs cannot be forked ({error})")
            return self.step(action)
        if (outcome := split.first_step(action, self._patience)) is None:
            self.abandon()
            self._stay("The envs hang in a fork, as those do that call TensorFlow, JAX or PyTorch")
            return self.step(action)
        self.step = split.step
        if self._is_auto:
            self._measure(split.step, REVIEWING_SECONDS, self._review)
        return outcome

    def _review(self, seconds: float) -> None:
        """Takes the envs back if the forks do not pay, as when other jobs have the cores."""
        assert self._split
        if seconds > PAYING * self._alone_seconds:
            self._split.end_rollout()
            # If that fails they stay away, and their copies here are lost.
            if self._split.lag()():
                self.abandon()
                self.step = self._batch.step

    def _stay(self, reason: str) -> None:
        self.step = self._batch.step
        if not self._is_auto:
            warnings.warn(f"{reason}, {_INSTEAD}", stacklevel=2)


def _cores() -> int:
    """A container may show all its host's, and ration their time."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(int(quota) // int(period), 1))
    return cores
