"""What cloning and distillation share: any two kinds of policy are compared as distributions."""

import tensorflow as tf

from agents_tk.algorithms.agent import Agent
from agents_tk.core.tensors import map_nest
from agents_tk.core.types import Nest, Tensor
from agents_tk.maths.distributions import Joint
from agents_tk.policies.bandits import LinearPolicy
from agents_tk.policies.base import Policy


def require_agent(name: str, agent: Agent) -> None:
    """Raises unless it has a policy that can learn here."""
    if not isinstance(agent, Agent):
        raise TypeError(f"`{name}` must be an agent, such as `PPO(env)`. Received: {agent!r}")
    if isinstance(agent.policy, LinearPolicy):
        raise TypeError(f"`{name}` is a LinearBandit, which learns only from rewards. Use `fit`.")
    if agent.replicas.strategy:
        raise ValueError(
            f"`{name}` was built under a strategy. Teach one that was not, and load its weights."
        )


def agreement(distribution: Joint, action: Nest) -> dict[str, Tensor]:
    """Returns each row's `accuracy` over its choices, and `action_error` over the rest."""
    pairs = list(zip(*map(tf.nest.flatten, (distribution.mode(), action)), strict=True))
    parts = {
        "accuracy": [x == y for x, y in pairs if x.dtype.is_integer],
        "action_error": [
            tf.abs(tf.where(tf.abs(y) == 1, tf.clip_by_value(x, -1, 1), x) - y)
            for x, y in pairs
            if x.dtype.is_floating
        ],
    }
    parts = map_nest(lambda x: tf.cast(x, tf.float32), parts)
    return {name: tf.reduce_mean(tf.concat(x, 1), 1) for name, x in parts.items() if x}


def agreement_names(policy: Policy) -> tuple[str, ...]:
    """Returns the keys of `agreement`."""
    is_mean = policy.action_layout.is_mean
    return ("accuracy",) * (not is_mean.all()) + ("action_error",) * bool(is_mean.any())
