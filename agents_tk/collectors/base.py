"""What the training loop collects through, and what a collector knows of an agent."""

import abc
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import keras
import tensorflow as tf

from agents_tk.collectors.acting import ActingStep
from agents_tk.core.randomness import RootSeed, make_seed
from agents_tk.core.replicas import Replicas
from agents_tk.core.specs import EnvSpec
from agents_tk.core.types import Logs, Nest, Rollout, Seed, TimeStep, Transition
from agents_tk.envs.source import EnvSource
from agents_tk.policies.exportable import ExportablePolicy
from agents_tk.settings.shared import AgentSettings


class PolicyOwner(Protocol):
    """An agent, as far as collecting goes. `Agent` documents the members."""

    spec: EnvSpec
    policy: ExportablePolicy
    settings: AgentSettings
    seed: int
    root_seed: RootSeed
    replicas: Replicas
    iterations: keras.Variable
    env_steps: keras.Variable
    run_eagerly: bool
    uses_xla: bool
    replays: bool
    tolerates_lag: bool
    learns_from_logs: bool
    plays_both_sides: bool

    def get_config(self) -> dict[str, Any]: ...

    def require_playable(self, source: EnvSource) -> None: ...


class Carry(NamedTuple):
    """Where the envs and the policy stand between two rollouts."""

    env_state: Nest  # `()` where the envs keep their own.
    step: TimeStep
    policy_state: Nest
    figures: Nest = ()  # Those of a compiled env's episodes so far.


class Collector(abc.ABC):
    """Plays a policy in a batch of envs: `attach`, then `start`, and then `collect` many times.

    Attributes:
        traceable: Whether `collect` is a pure function made of TensorFlow ops. If it is, it is
            compiled together with learning, and its carry is all there is to resume from.
        is_local: Whether the envs are stepped on this thread, whenever `collect` is called.
        plays: Whether its steps are this policy's, so that their returns are worth logging.
        resets_envs: Whether `start` ends the episodes in progress.
        figure_names: Those of the columns of its rollouts' `figures`, if they have any.
    """

    traceable: bool = False
    is_local: bool = False
    plays: bool = True
    resets_envs: bool = True

    def __init__(self, source: EnvSource, policy: ExportablePolicy, num_envs: int) -> None:
        self.source, self.policy, self.num_envs = source, policy, num_envs
        self.figure_names = source.info_keys.names if source.has_figures else []

    @abc.abstractmethod
    def attach(self, length: int, acting_step: Callable[[], ActingStep]) -> None:
        """Gets ready for a newly traced agent, and for rollouts of this length."""

    @abc.abstractmethod
    def start(self, seed: Seed) -> Carry:
        """Starts an episode in every env."""

    @abc.abstractmethod
    def collect(self, carry: Carry, length: int, seed: Seed) -> tuple[Carry, Rollout]:
        """Takes `length` steps in every env."""

    def wait(self, length: int) -> float:
        """Returns how many rollouts can be had without waiting on others. It may wait a moment."""
        return math.inf

    def asks_to_stop(self) -> bool:
        """Whether no more rollouts will come."""
        return False

    def logs(self) -> Logs:
        """Returns any figures of its own."""
        return {}

    def trace_key(self) -> Hashable:
        """Returns what is equal for collectors that may share a traced program."""
        return type(self), self.num_envs

    def env_trace(self) -> list[Any] | None:
        """Returns what a compiled env computes now, if that can change."""
        return None

    def fingerprint(self) -> str:
        """Names the env in which a saved carry can go on. It is empty if there is none."""
        return ""

    def takes_over(self, previous: "Collector | None") -> bool:
        """Goes on with the episodes that `previous` has left in its envs, if it safely can."""
        return previous is self

    def is_disturbed(self) -> bool:
        """Whether the envs may no longer stand where `collect` left them."""
        return False

    def guard(self, is_on: bool) -> None:
        """Is told when the envs come to rest, and when they are about to be played."""
        return None

    def set_aside(self) -> None:
        """Is told that the envs are the user's again, until another collector `takes_over`."""
        return None

    def end(self, error: BaseException | None, is_complete: bool) -> None:
        """Is told how training has ended, if it has begun."""
        return None

    def close(self, error: BaseException | None) -> None:
        """Lets go of whatever it has started."""
        return None


def example_transition(policy: ExportablePolicy, batch_size: int) -> Transition:
    """Returns `[B]` transitions as a collector records them, for building and tracing."""
    step, state = policy.example_step(batch_size), policy.initial_exploring_state(batch_size)
    chosen = policy.explore(step, state, policy.noise(batch_size, make_seed(0)))
    flag, reward = step.first, tf.zeros(batch_size)
    return Transition(step, chosen.action, reward, flag, flag, step, chosen.extras, flag)
