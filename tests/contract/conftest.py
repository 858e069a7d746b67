"""The tests in this folder hold for every agent."""

import dataclasses

import pytest

from agents_tk.settings import AGENT_SETTINGS
from tests.helpers import small_agent
from tests.toy_envs import TWO, UNIT

# AlphaZero takes only games, and Dreamer is slow to trace. Each has tests of its own.
KINDS = [name.upper() for name in AGENT_SETTINGS if name not in ("alphazero", "dreamer")]


@dataclasses.dataclass
class Kit:
    """An algorithm, with an env and an action space that it can serve."""

    kind: str

    def __post_init__(self):
        self.actions = AGENT_SETTINGS[self.kind.lower()].actions
        self.replays = hasattr(AGENT_SETTINGS[self.kind.lower()], "replay_capacity")
        self.discrete = self.actions != "bounded"
        self.env, self.action_space = (
            ("CartPole-v1", TWO) if self.discrete else ("Pendulum-v1", UNIT)
        )

    def agent(self, env=None, **arguments):
        return small_agent(env or self.env, kind=self.kind, **arguments)

    def learner(self, env, **arguments):
        """An agent with enough updates to solve a probe in a few thousand steps."""
        eager = {
            "PPO": {"update_epochs": 10, "normalize_rewards": False, "max_gradient_norm": None},
            "IMPALA": {"minibatches": 4, "normalize_rewards": False, "max_gradient_norm": None},
            "PQN": {"update_epochs": 10, "epsilon_decay_steps": 2000},
            "DQN": {"target_update_period": 10, "epsilon_decay_steps": 2000},
            "SAC": {"target_update_rate": 0.1, "temperature": 1e-3, "learn_temperature": False},
            "TD3": {"target_update_rate": 0.2},
        }[self.kind]
        if self.replays:
            eager |= {"updates_per_step": 0.5, "warmup_steps": 300}
        return self.agent(env, **{"learning_rate": 0.005} | eager | arguments)


@pytest.fixture(params=KINDS)
def kit(request):
    return Kit(request.param)
