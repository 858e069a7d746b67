"""`collect` and `train_on_rollout`: the two halves of an iteration, for the user's own loop."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from agents_tk.collectors.acting import DIVERGED
from agents_tk.collectors.base import Collector, example_transition
from agents_tk.collectors.logged import DatasetCollector
from agents_tk.collectors.opening import open_collector
from agents_tk.collectors.totals import Totals, with_totals
from agents_tk.core.randomness import derive
from agents_tk.core.rules import COUNT
from agents_tk.core.tensors import map_nest, run_if
from agents_tk.core.types import Logs, Rollout, Tensor, Transition
from agents_tk.datasets.dataset import Dataset
from agents_tk.envs.figures import InfoKeys
from agents_tk.envs.options import WithOptions
from agents_tk.envs.source import EnvLike, EnvSource
from agents_tk.external.opened import is_for_simulators
from agents_tk.external.simulators import Simulators
from agents_tk.training.consent import ExportNotice
from agents_tk.training.faults import NO_FAULT, FaultFinder
from agents_tk.training.learner import COLLECT, iteration_seed
from agents_tk.training.program import Program, compiled
from agents_tk.training.trainer import Trainer

Iteration = Callable[[Rollout, Totals], tuple[Tensor, Tensor]]
_MOST_ROWS_TO_FILL = 64  # Of each stream, in one call.


class OwnLoop:
    """Keeps the envs open from one `collect` to the next, and the functions that it has traced."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._learner = trainer, trainer.learner
        self._collector: Collector | None = None
        self._program: Program | None = None
        self._fingerprint: str | None = None
        self._envs = contextlib.ExitStack()
        weakref.finalize(self, self._envs.close)
        self._cache: dict[Any, Any] = {}
        self._counts: dict[str, tuple[int, int]] = {}
        self._is_in_fit = False
        # The totals of the latest rollout, which mark it. And whether it was the latest stored.
        self._latest, self._is_stored = None, True

    def collect(
        self, env: EnvLike, steps: int, num_envs: int | None, info_keys: Mapping[str, str] | None
    ) -> Rollout:
        """Does the work of `Agent.collect`."""
        trainer, steps = self._trainer, COUNT.check("steps", steps)
        self._refuse_in_fit()
        collector = self._collector
        is_open = collector and (env is collector.source.given or _is_id(env, collector.source))
        is_open = is_open and InfoKeys(info_keys).identity() == trainer.info_keys.identity()
        if not (collector and is_open and num_envs in (None, collector.num_envs)):
            collector = self._open(env, num_envs, info_keys)
        # Tracing the env at each call, as `fit` does, would take far longer than playing it.
        if self._fingerprint != (fingerprint := collector.fingerprint()):
            self._fingerprint = fingerprint
            trainer.doubt_env()
        program = self._resume(collector, math.ceil(steps / collector.num_envs))
        seed = self.compiled(self._rollout_seed)(self.count("rollouts"))
        trainer.leave()
        position, rollout = program.collect(trainer.position, seed)
        trainer.stand_at(position)
        totals, figures = map_nest(
            lambda x: np.asarray(x).tolist(), (rollout.totals, rollout.figures)
        )
        trainer.count_episodes(Totals(*totals), figures)
        self._notice.review()
        self._latest, self._is_stored = rollout.totals, False
        return rollout

    def train(self, rollout: Rollout, iteration: Iteration) -> Logs:
        """Checks a rollout and passes it to `iteration`, which is a method of the learner."""
        learner, rollout = self._learner, self._checked(rollout)
        data = rollout.transitions
        key, anchor = (iteration, *data.valid.shape), learner.policy.anchor
        if key not in self._cache or (anchor and anchor.start is None):  # It has just been cloned.
            # Regrouping replay would restart the episodes, though gaps are marked here.
            position = self._trainer.state.position
            learner.prepare(*reversed(data.valid.shape))
            self._trainer.state.position = position
            self._cache[key] = compiled(learner, functools.partial(self._if_sound, iteration))
        learner.reset_metrics()
        fault, (updates, sums) = self._cache[key](rollout)
        if (fault := int(fault)) != NO_FAULT:
            raise FaultFinder(learner.spec, data.valid.shape[1]).error(fault, 0)
        self._is_stored = rollout.totals is self._latest
        learner.policy.keep_sample(data.step.observation, data.step.action_mask, data.valid)
        learner.confirm_memory()
        logs = self.logs(sums.numpy() / int(updates)) if updates else {}
        return {
            "env_steps": int(learner.env_steps.numpy()),
            **self._trainer.episode_logs(),
            **logs,
            **learner.policy.schedule_logs(),
        }

    def fill(self, data: Dataset, store: Iteration) -> None:
        """Passes each row of a dataset to `store`, once."""
        learner, state = self._learner, self._trainer.state
        self._refuse_in_fit()
        collector = DatasetCollector(source := EnvSource(data, learner.spec), learner)
        # Few calls, of one size, and with little padding.
        calls = math.ceil(collector.pass_length / _MOST_ROWS_TO_FILL)
        length = math.ceil(collector.pass_length / calls)
        needed, capacity = (
            calls * length * collector.num_envs,
            vars(learner.settings)["replay_capacity"],
        )
        if needed > capacity:
            raise ValueError(
                f"{data.name} has {len(data):,} rows, and `replay_capacity` is {capacity:,}. Make "
                f"the agent with at least {needed:,}."
            )
        collector.attach(length)
        carry, unfinished = collector.start(None), tf.zeros((collector.num_envs, 2))
        for _ in range(calls):
            carry, rollout = collector.collect(carry, length, None)
            unfinished, rollout = with_totals(unfinished, rollout)
            rows = rollout.transitions._replace(
                valid=rollout.transitions.valid & ~rollout.is_repeat
            )
            self.train(rollout._replace(transitions=rows), store)
        state.note_env(source)
        state.position = []  # The next steps of any envs would not follow on from these.

    def logs(self, means: Tensor) -> Logs:
        """Names a vector of logs, and adds those of Keras's metrics. It raises on a NaN loss."""
        if not math.isfinite(means[0]):
            raise FloatingPointError(DIVERGED)
        return self._learner.log_vector.unpack(means.tolist()) | self._learner.metric_logs()

    def count(self, name: str) -> Tensor:
        """Counts the earlier calls with this name in this iteration, so that each has its seed."""
        now = int(self._learner.iterations.numpy())
        iteration, earlier = self._counts.get(name, (-1, 0))
        self._counts[name] = now, earlier + 1 if iteration == now else 0
        return tf.constant(self._counts[name][1])

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compiles a function once, until `forget_traces`."""
        return self.cached(function, lambda: compiled(self._learner, function))

    def cached(self, key: Any, make: Callable[[], Any]) -> Any:
        """Makes a value once, until `forget_traces`."""
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def forget_traces(self) -> None:
        """Lets go of all that has been traced."""
        self._cache.clear()
        self._program = None

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Makes way for a call of `fit`."""
        self._close()
        self._is_in_fit = True
        try:
            yield
        finally:
            self._is_in_fit = False

    def _close(self) -> None:
        """Leaves the envs as the end of a `fit` does."""
        if self._collector:
            self._collector.set_aside()
        if self._learner.replays and not self._is_stored:  # The next steps would not follow on.
            self._trainer.state.position = []
        self._collector, self._program, self._is_stored = None, None, True
        self._envs.close()

    def _open(
        self, env: EnvLike, num_envs: int | None, info_keys: Mapping[str, str] | None
    ) -> Collector:
        self._close()
        learner, trainer = self._learner, self._trainer
        if learner.replicas.strategy or isinstance(env, Simulators) or is_for_simulators(env):
            raise ValueError("Simulators and the replicas of a strategy need `fit`.")
        callbacks: list[keras.callbacks.Callback] = []
        with contextlib.ExitStack() as opened:
            source = opened.enter_context(EnvSource(env, learner.spec, True, info_keys))
            collector = open_collector(
                learner, source, callbacks, trainer.collector, num_envs, trainer.state.num_envs
            )
            if callbacks or not collector.is_local:
                raise ValueError(
                    "Self-play needs `fit`, as simulators do. To collect from a game, give it an "
                    "opponent: `atk.envs.Versus(game, opponent)`."
                )
            self._envs.push(opened.pop_all())
        trainer.wrappers, trainer.done = source.wrappers.after_training(), 0
        self._notice = ExportNotice(trainer, trainer.wrappers, [])
        learner.enter(source.wrappers)
        trainer.state.note_env(source)
        self._collector, trainer.info_keys = collector, source.info_keys
        if not source.has_own_count:
            trainer.state.num_envs = collector.num_envs
        self._fingerprint = None
        return collector

    def _resume(self, collector: Collector, length: int) -> Program:
        trainer = self._trainer
        while True:
            program = self._program
            is_current = program is trainer.program and bool(trainer.state.position)
            if not (program and is_current and program.length == length):
                self._program = program = trainer.prepare(collector, length)
                trainer.resume(program, collector)
            trainer.confirm_env()
            if program is trainer.program:
                trainer.restart_if_disturbed(program)
                return program

    def _rollout_seed(self, earlier: Tensor) -> Tensor:
        """An iteration's first rollout is the one that `fit` would have played."""
        seed = iteration_seed(self._learner, COLLECT)
        return tf.where(earlier > 0, derive(seed, 2 + earlier), seed)

    def _if_sound(self, iteration: Iteration, rollout: Rollout) -> tuple[Tensor, Any]:
        learner, data = self._learner, rollout.transitions
        fault = FaultFinder(learner.spec, data.valid.shape[1]).find(data)
        totals, idle = Totals(*tf.unstack(rollout.totals)), (0, learner.log_vector.zeros())
        return fault, run_if(fault == NO_FAULT, lambda: iteration(rollout, totals), idle)

    def _refuse_in_fit(self) -> None:
        if self._is_in_fit:
            raise RuntimeError(
                "This agent is inside `fit`, which collects and learns by itself. From a callback, "
                "`act` and `evaluate` work."
            )

    def _checked(self, rollout: Rollout) -> Rollout:
        self._refuse_in_fit()
        if self._learner.replicas.strategy:
            raise ValueError("The replicas of a strategy need `fit`.")
        if not isinstance(rollout, Rollout):
            raise TypeError(
                f"`rollout` must be what `collect` returns. Received: a {type(rollout).__name__}"
            )
        size = tuple(rollout.transitions.valid.shape)

        def specs() -> Transition:
            example = example_transition(self._learner.policy, 1)
            return map_nest(lambda x: tf.TensorSpec((*size, *x.shape[1:]), x.dtype), example)

        data = conformed("rollout", rollout.transitions, self.cached(size, specs), "`collect`")
        return rollout._replace(transitions=data, figures=())


def conformed(name: str, given: Any, like: Any, origin: str) -> Any:
    """Returns a named tuple in the dtypes of `like`, or raises. The user may have changed it."""
    if type(given) is not type(like):
        raise TypeError(
            f"`{name}` must be what {origin} returns. Received: a {type(given).__name__}"
        )
    for field, *pair in zip(like._fields, given, like, strict=True):
        found, wanted = (map_nest(lambda x: str(tuple(np.shape(x))), part) for part in pair)
        if found != wanted:
            raise ValueError(
                f"The {name}'s `{field}` has the shapes {found}, and this agent needs {wanted}. "
                f"Take it from this agent's {origin}, and keep its shapes."
            )
    return map_nest(lambda x, y: tf.cast(x, y.dtype), given, like)


def _is_id(env: EnvLike, source: EnvSource) -> bool:
    return isinstance(env, str | WithOptions) and env == source.given
