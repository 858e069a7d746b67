"""Saves policies with TF-Agents' own PolicySaver, each with the answers that it gives live."""

import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tf_agents.environments import suite_gym
from tf_agents.networks import actor_distribution_network, q_network, q_rnn_network
from tf_agents.policies import PolicySaver, actor_policy, greedy_policy, q_policy
from tf_agents.specs import TensorSpec, tensor_spec
from tf_agents.trajectories import TimeStep

tf.keras.utils.set_random_seed(0)
cartpole, pendulum = (suite_gym.load(name) for name in ("CartPole-v1", "Pendulum-v1"))


def specs(env):
    return tensor_spec.from_spec((env.time_step_spec(), env.action_spec()))


def q_values(network_class, **options):
    step, action = specs(cartpole)
    return q_policy.QPolicy(step, action, network_class(step.observation, action, **options))


def masked():
    step, action = specs(cartpole)
    both = {"observation": step.observation, "action_mask": TensorSpec((2,), tf.int32, "mask")}
    return q_policy.QPolicy(
        step._replace(observation=both),
        action,
        q_network.QNetwork(step.observation, action),
        observation_and_action_constraint_splitter=lambda x: (x["observation"], x["action_mask"]),
    )


def continuous():
    step, action = specs(pendulum)
    network = actor_distribution_network.ActorDistributionNetwork(step.observation, action)
    return actor_policy.ActorPolicy(step, action, network)


POLICIES = {
    "stateless": (q_values(q_network.QNetwork), {}),
    "named": (q_values(q_network.QNetwork), {"batch_size": 1, "use_nest_path_signatures": False}),
    "recurrent": (q_values(q_rnn_network.QRnnNetwork, lstm_size=(4,)), {}),
    "masked": (masked(), {}),
    "continuous": (continuous(), {}),
}
for name, (drawing, options) in POLICIES.items():
    policy, folder = greedy_policy.GreedyPolicy(drawing), Path(sys.argv[1], name)
    PolicySaver(policy, **options).save(str(folder / "1"))
    generator, state, rows = np.random.default_rng(0), policy.get_initial_state(1), []
    for time in range(20):
        values = generator.normal(0, 3, (1, 3 if name == "continuous" else 4)).astype(np.float32)
        mask = np.int32([[[0, 1], [1, 0], [1, 1]][time % 3]])
        shown = {"observation": values, "action_mask": mask} if name == "masked" else values
        first = time % 10 == 0
        step = TimeStep(np.int32([not first]), np.float32([0]), np.float32([1]), shown)
        action, state, _ = policy.action(tf.nest.map_structure(tf.constant, step), state)
        answer = np.hstack([leaf[0] for leaf in tf.nest.flatten((action, state))])
        observation = tf.nest.map_structure(lambda leaf: leaf[0].tolist(), shown)
        rows.append({"first": first, "observation": observation, "answer": answer.tolist()})
    (folder / "rows.json").write_text(json.dumps(rows))
