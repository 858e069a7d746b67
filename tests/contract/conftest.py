"""The tests in this folder hold for every agent."""

import dataclasses

import pytest
import tensorflow as tf

from agents_tk.settings import AGENT_SETTINGS
from exporters.runtime.internals import concrete_functions
from tests.helpers import small_agent
from tests.toy_envs import TWO, UNIT

# AlphaZero takes only games, and Dreamer is slow to trace. Each has tests of its own, as have
# the agents for logs.
KINDS = ["PPO", "DQN", "PQN", "SAC", "TD3", "IMPALA"]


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

    def agent(self, env=None, make=small_agent, **arguments):
        return make(env or self.env, kind=self.kind, **arguments)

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


def kits(*kinds, slow=()):
    """Limits a test to some agents, where the others would run the same code."""
    marked = [pytest.param(kind, marks=pytest.mark.slow) for kind in slow]
    return pytest.mark.parametrize("kit", [*kinds, *marked], indirect=True)


def assert_fit_for_a_gpu(agent):
    """Checks that what the agent has traced for training is one XLA computation."""
    (function,) = concrete_functions(agent.train_function)
    graph = function.graph.as_graph_def()
    ops = {node.op for node in graph.node}
    ops |= {node.op for inner in graph.library.function for node in inner.node_def}
    assert function.function_def.attr["_XlaMustCompile"].b
    assert {"ResourceGather" if agent.replays else "GatherV2", "AssignSubVariableOp"} <= ops
    assert not [op for op in ops if "PyFunc" in op or "Cudnn" in op or op.startswith("Random")]
    # Only int32 variables are kept on the host, whatever the device.
    assert tf.int32 not in {variable.dtype for variable in function.variables}


@pytest.fixture(params=KINDS)
def kit(request):
    return Kit(request.param)
