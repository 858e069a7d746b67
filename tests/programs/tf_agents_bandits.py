"""Trains on TF-Agents' bandit envs, and prints some actions and the rows that were learnt from."""

import numpy as np
import tensorflow as tf
from tf_agents.bandits.environments.bandit_tf_environment import BanditTFEnvironment
from tf_agents.bandits.environments.stationary_stochastic_per_arm_py_environment import (
    StationaryStochasticPerArmPyEnvironment,
)
from tf_agents.bandits.environments.wheel_py_environment import WheelPyEnvironment
from tf_agents.specs import BoundedTensorSpec
from tf_agents.trajectories import time_step_spec

import agents_tk as atk


class Constant(BanditTFEnvironment):
    def __init__(self):
        action = BoundedTensorSpec((), tf.int32, 0, 1)
        super().__init__(time_step_spec(tf.TensorSpec((1,))), action, batch_size=8)

    def _observe(self):
        return tf.ones((8, 1))

    def _apply_action(self, action):
        return tf.cast(action, tf.float32)


def show(env, steps, *seen, **options):
    agent = atk.LinearBandit(env, seed=0)
    agent.compile(jit_compile=False)
    agent.fit(env, steps, verbose=0)
    print(agent.act(*seen, **options)[0].tolist(), int(agent.policy.rewards.count.numpy()))


np.random.seed(0)
wheel = WheelPyEnvironment(0.5, [1.2, 1, 1, 1, 1], [0.01] * 5, 50.0, 0.01, batch_size=16)
show(wheel, 2048, [[0.6, 0.6], [0.6, -0.6], [-0.6, 0.6], [-0.6, -0.6]])
per_arm = StationaryStochasticPerArmPyEnvironment(
    lambda: np.float32(np.random.random(2)),
    lambda: np.float32(np.random.random(1)),
    3,
    lambda features: features[2],
    lambda: np.int32(np.random.randint(2, 4)),
    batch_size=8,
)
seen = {"global": np.zeros((2, 2)), "per_arm": [[[0.1], [0.5], [0.9]]] * 2}
show(per_arm, 1024, seen, action_mask=[[1, 1, 1], [1, 1, 0]])
show(Constant(), 512, [[1.0]])
