"""The protocol that the training loop collects through."""

import math
from typing import NamedTuple, Protocol

from agents_tk.core.types import Logs, Nest, Rollout, Seed, TimeStep

DIVERGED = (
    "Training has diverged: the policy's actions or its loss are no longer finite. "
    "Lower the learning rate, and go back to a checkpoint."
)


class Carry(NamedTuple):
    """Where the envs and the policy stand between two rollouts."""

    env_state: Nest  # `()` where the envs keep their own.
    step: TimeStep
    policy_state: Nest


class Collector(Protocol):
    """Plays a policy in a batch of envs.

    Attributes:
        traceable: Whether `collect` is a pure function made of TensorFlow ops. If it is, it is
            compiled together with learning, and its carry is all there is to resume from.
    """

    traceable: bool

    def start(self, seed: Seed) -> Carry:
        """Starts an episode in every env."""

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
