"""Some of the envs, played apart from the learner: by a worker, or for one replica."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from agents_tk.collectors.acting import ActingStep
from agents_tk.collectors.base import Carry, Collector, PolicyOwner
from agents_tk.collectors.compiled import CompiledCollector
from agents_tk.collectors.python import PythonCollector
from agents_tk.collectors.totals import with_totals
from agents_tk.core.randomness import make_seed
from agents_tk.core.tensors import map_nest, own_function
from agents_tk.core.types import Rollout, Seed
from agents_tk.envs.processes.stepper import ALONE, Plan
from agents_tk.envs.source import EnvSource
from agents_tk.envs.tensor_env import TensorEnv
from agents_tk.networks.inspection import has_convolutions
from agents_tk.policies.exportable import ExportablePolicy, seeded_actor


def local_collector(
    source: EnvSource, policy: ExportablePolicy, num_envs: int, others: object, plan: Plan = ALONE
) -> Collector:
    """Returns what steps the envs on this thread. The last two are as for `PythonCollector`."""
    if isinstance(source.env, TensorEnv):
        return CompiledCollector(source, policy, num_envs)
    return PythonCollector(source, policy, num_envs, others, plan)


class Share(NamedTuple):
    """What each player is to do."""

    num_envs: int
    length: int
    run_eagerly: bool
    jit_compile: bool


class Player:
    """An ordinary collector that keeps its own place, and its own stream of seeds."""

    def __init__(
        self, policy: ExportablePolicy, source: EnvSource, share: Share, seed: Sequence[int]
    ) -> None:
        self._length, self._seed, self._rollouts = share.length, seed, 0
        others = seeded_actor(policy, int(make_seed(*seed)[0]) % 2**31)
        collector = local_collector(source, policy, share.num_envs, others)
        collector.attach(share.length, lambda: ActingStep(policy, *share))
        self._collect, self._follow = collector.collect, with_totals
        if not share.run_eagerly:
            self._follow = own_function(with_totals)
            if collector.traceable:
                self._collect = _on_this_device(collector.collect, policy, share.jit_compile)
        self._carry = collector.start(self._next_seed())
        self._unfinished = tf.zeros((share.num_envs, 2))

    def play(self) -> Rollout:
        """Returns the next rollout, in NumPy arrays and with its totals."""
        self._carry, rollout = self._collect(self._carry, self._length, self._next_seed())
        self._unfinished, rollout = self._follow(self._unfinished, rollout)
        return map_nest(np.asarray, rollout)

    def _next_seed(self) -> Seed:
        self._rollouts += 1
        return tf.constant(make_seed(*self._seed, self._rollouts))


class Gatherer(Collector):
    """Sets the rollouts of `count` players side by side. `wait` leaves them in `rollouts`."""

    def __init__(self, source: EnvSource, owner: PolicyOwner, num_envs: int, count: int) -> None:
        super().__init__(source, owner.policy, num_envs)
        self.owner, self.count = owner, count
        self.rollouts: list[Rollout] = []

    def share(self, length: int) -> Share:
        """Returns each player's."""
        use_xla = self.owner.uses_xla and not has_convolutions(self.policy)
        return Share(self.num_envs // self.count, length, self.owner.run_eagerly, use_xla)

    def start(self, seed: Seed) -> Carry:
        return Carry._make([()] * 4)

    def collect(self, carry: Carry, length: int, seed: Seed) -> tuple[Carry, Rollout]:
        transitions, states, totals, _, figures, _ = zip(*self.rollouts, strict=True)
        self.rollouts = []
        rollout = Rollout(
            map_nest(lambda *parts: np.concatenate(parts, axis=1), *transitions),
            map_nest(lambda *parts: np.concatenate(parts), *states),
            np.sum(totals, axis=0),
            figures=map_nest(lambda *parts: np.sum(parts, axis=0), *figures),
        )
        return carry, map_nest(tf.constant, rollout)


def _on_this_device(
    function: Callable[..., Any], policy: ExportablePolicy, jit_compile: bool
) -> Any:
    """XLA reads only its own device's variables, and a mirrored one would give its first copy."""
    device = tf.identity(0.0).device

    def placed(*arguments: Any) -> Any:
        copies = [(weight, getattr(weight.value, "values", ())) for weight in policy.weights]
        own = [(weight, x.value()) for weight, each in copies for x in each if x.device == device]
        with keras.StatelessScope(own):
            return function(*arguments)

    return own_function(placed, jit_compile)
