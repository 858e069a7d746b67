"""The data that passes between envs, policies and learners.

Acting data is `[B, ...]` and stored data `[T, B, ...]`. An absent part is `()`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

Nest: TypeAlias = Any  # Dicts and tuples of arrays or tensors, to any depth.
Tensor: TypeAlias = Any  # A tensor, or a NumPy array on its way to becoming one.
Seed: TypeAlias = Any  # An `int32[2]` for stateless random ops.
Logs: TypeAlias = dict[str, Any]  # Scalars by name.

FRAMES = "frames"  # The key of the earlier observations in the state of a policy that stacks them.


class TimeStep(NamedTuple):
    """What a policy is shown."""

    observation: Nest
    action_mask: Nest
    first: Tensor  # Whether an episode starts here, so that memory must be cleared.
    # What memory is then set to, if not zeros: an episode from outside may arrive in pieces.
    memory: Nest = ()


class Outcome(NamedTuple):
    """What a batch of self-resetting envs answers to a batch of actions."""

    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    next_step: TimeStep  # The true successor, never a reset observation.
    valid: Tensor  # False where a vector env spent the step on a reset.
    following_step: TimeStep  # What to act on next: a reset observation after an episode's end.
    own_reward: Nest = ()  # What counts in the return, if wrappers have changed `reward`.
    info: Nest = ()  # Of compiled envs, the `[B, columns]` values that figures are made from.

    @property
    def counted_reward(self) -> Tensor:
        """What this step adds to the episodes' returns."""
        return self.own_reward if len(self.own_reward) else self.reward


class PolicyStep(NamedTuple):
    """What a policy answers."""

    action: Nest  # As sampled. `Policy.to_env` turns it into the env's units.
    state: Nest
    extras: Nest  # Whatever the learner will need, such as the log-probability.
    scores: Sequence[Tensor] = ()  # The floats that led to the action, which may hide their NaN.


class Choice(NamedTuple):
    """A `PolicyStep`, less its state."""

    action: Nest
    extras: Nest
    scores: Tensor


class Transition(NamedTuple):
    """One whole step of experience."""

    step: TimeStep
    action: Nest
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    next_step: TimeStep
    extras: Nest
    valid: Tensor

    @classmethod
    def of(cls, step: TimeStep, chosen: PolicyStep, outcome: Outcome) -> "Transition":
        """Records that `chosen` in `step` led to `outcome`."""
        return cls(
            step,
            chosen.action,
            outcome.reward,
            outcome.terminated,
            outcome.truncated,
            outcome.next_step,
            chosen.extras,
            outcome.valid,
        )


class Rollout(NamedTuple):
    """`[T, B]` transitions, and the policy's state before row 0."""

    transitions: Transition
    policy_state: Nest
    # The count, returns and lengths of the episodes that end in it, where its rows cannot tell.
    totals: Nest = ()
    own_rewards: Nest = ()  # Each row's `Outcome.own_reward`. Nothing learns from them.
    # The user's figures of the episodes that end in it: their `[2, columns]` sums and counts.
    figures: Nest = ()
    is_repeat: Nest = ()  # Of a dataset's rows, whether each has been drawn before.
