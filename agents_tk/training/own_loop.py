"""`collect` and `train_on_rollout`: the two halves of an iteration, for the user's own loop."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from agents_tk.collectors.acting import DIVERGED
from agents_tk.collectors.base import Collector, example_transition
from agents_tk.collectors.opening import open_collector
from agents_tk.collectors.totals import Totals
from agents_tk.core.randomness import derive
from agents_tk.core.rules import COUNT
from agents_tk.core.tensors import map_nest, run_if
from agents_tk.core.types import Logs, Rollout, Tensor, Transition
from agents_tk.envs.source import EnvLike, EnvSource
from agents_tk.training.consent import ExportNotice
from agents_tk.training.faults import NO_FAULT, FaultFinder
from agents_tk.training.learner import COLLECT, iteration_seed
from agents_tk.training.program import Program, compiled
from agents_tk.training.trainer import Trainer

Iteration = Callable[[Rollout, Totals], tuple[Tensor, Tensor]]


class OwnLoop:
    """Keeps the envs open from one `collect` to the next, and the functions that it has traced."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._learner = trainer, trainer.learner
        self._collector: Collector | None = None
        self._program: Program | None = None
        self._envs = contextlib.ExitStack()
        weakref.finalize(self, self._envs.close)
        self._functions: dict[Any, Callable[..., Any]] = {}
        self._counts: dict[str, tuple[int, int]] = {}
        self._unlearnt = 0

    def collect(self, env: EnvLike, steps: int, num_envs: int | None) -> Rollout:
        """Does the work of `Agent.collect`."""
        trainer, steps = self._trainer, COUNT.check("steps", steps)
        collector = self._collector
        is_open = collector and (env is collector.source.given or _is_id(env, collector.source))
        if not (collector and is_open and num_envs in (None, collector.num_envs)):
            collector = self._open(env, num_envs)
        program = self._resume(collector, math.ceil(steps / collector.num_envs))
        seed = self.compiled(self._rollout_seed)(self.count("rollouts"))
        trainer.leave()
        position, rollout = program.collect(trainer.position, seed)
        trainer.stand_at(position)
        trainer.count_episodes(Totals(*rollout.totals.numpy().tolist()))
        self._notice.review()
        self._unlearnt += 1
        return rollout

    def train(self, rollout: Rollout, iteration: Iteration) -> Logs:
        """Checks a rollout and passes it to `iteration`, which is a method of the learner."""
        learner, rollout = self._learner, self._checked(rollout)
        data = rollout.transitions
        if (key := (iteration, *data.valid.shape)) not in self._functions:
            learner.prepare(data.valid.shape[1])
            self._functions[key] = compiled(learner, functools.partial(self._if_sound, iteration))
        learner.reset_metrics()
        fault, (updates, sums) = self._functions[key](rollout)
        if (fault := int(fault)) != NO_FAULT:
            raise FaultFinder(learner.spec, data.valid.shape[1]).error(fault, 0)
        self._unlearnt -= 1
        learner.policy.keep_sample(data.step, data.valid)
        learner.confirm_memory()
        logs = self.logs(sums.numpy() / int(updates)) if updates else {}
        return {
            "env_steps": int(learner.env_steps.numpy()),
            **self._trainer.state.episodes.logs(),
            **logs,
            **learner.policy.schedule_logs(),
        }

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
        if function not in self._functions:
            self._functions[function] = compiled(self._learner, function)
        return self._functions[function]

    def forget_traces(self) -> None:
        """Lets go of all that has been traced."""
        self._functions.clear()
        self._program = None

    def close(self) -> None:
        """Leaves the envs as the end of a `fit` does."""
        if self._collector:
            self._collector.set_aside()
        if self._unlearnt and self._learner.replays:  # Replay's next steps would not follow on.
            self._trainer.state.position = []
        self._collector, self._program, self._unlearnt = None, None, 0
        self._envs.close()

    def _open(self, env: EnvLike, num_envs: int | None) -> Collector:
        self.close()
        learner, trainer = self._learner, self._trainer
        source = self._envs.enter_context(EnvSource(env, learner.spec, lasting=True))
        callbacks: list[keras.callbacks.Callback] = []
        collector = open_collector(
            learner, source, callbacks, trainer.collector, num_envs, trainer.state.num_envs
        )
        if callbacks:
            raise ValueError(
                "Self-play needs `fit`. To collect from a game, give it an opponent: "
                "`atk.envs.Versus(game, opponent)`."
            )
        if not collector.is_local:
            raise ValueError("Simulators and the replicas of a strategy need `fit`.")
        trainer.wrappers, trainer.done = source.wrappers.after_training(), 0
        self._notice = ExportNotice(trainer, trainer.wrappers, [])
        learner.enter(source.wrappers)
        learner.env_name, self._collector = source.name, collector
        if not source.has_own_count:
            trainer.state.num_envs = collector.num_envs
        trainer.doubt_env()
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

    @functools.cached_property
    def _example(self) -> Transition:
        return example_transition(self._learner.policy, 1)

    def _checked(self, rollout: Rollout) -> Rollout:
        """The user may have changed parts of it, or have taken it from another agent."""
        if self._learner.replicas.strategy:
            raise ValueError("The replicas of a strategy need `fit`.")
        if not isinstance(rollout, Rollout):
            raise TypeError(
                f"`rollout` must be what `collect` returns. Received: a {type(rollout).__name__}"
            )
        size, parts = tuple(rollout.transitions.valid.shape), []
        for name, like, given in zip(
            Transition._fields, self._example, rollout.transitions, strict=True
        ):
            wanted = map_nest(lambda x: str((*size, *x.shape[1:])), like)
            if (found := map_nest(lambda x: str(tuple(x.shape)), given)) != wanted:
                raise ValueError(
                    f"The rollout's `{name}` has the shapes {found}, and this agent needs "
                    f"{wanted}. Collect it with this agent, and keep its shapes."
                )
            parts.append(map_nest(lambda x, y: tf.cast(x, y.dtype), given, like))
        return rollout._replace(transitions=Transition._make(parts))


def _is_id(env: EnvLike, source: EnvSource) -> bool:
    return isinstance(env, str) and env == source.given
