"""TF-Agents' wheel bandit, which counts its regret. As a script, it is played by their LinUCB."""

import json
import sys

import numpy as np
from tf_agents.bandits.environments import wheel_py_environment as wheel

DELTA, MEANS, PRIZE, NOISE = 0.9, [1.2, 1.0, 1.0, 1.0, 1.0], 50.0, 0.01
BATCH, STEPS = 32, 20_480


class Wheel:
    """TF-Agents refuses a subclass of its wheel, so this listens in on one."""

    def __init__(self, seed):
        np.random.seed(seed)
        self.env = wheel.WheelPyEnvironment(DELTA, MEANS, [NOISE] * 5, PRIZE, NOISE, BATCH)
        self.regret, self.steps, step = 0.0, 0, self.env.step

        def counted(action):
            seen = self.env.current_time_step().observation
            best, after = wheel.compute_optimal_reward(seen, DELTA, MEANS[0], PRIZE), step(action)
            self.regret += float((best - after.reward).sum())
            self.steps += BATCH
            return after

        self.env.step = counted


def lin_ucb(seed, alpha):
    import tensorflow as tf
    from tf_agents.bandits.agents.lin_ucb_agent import LinearUCBAgent
    from tf_agents.environments import TFPyEnvironment
    from tf_agents.trajectories import from_transition

    env = TFPyEnvironment((task := Wheel(seed)).env)
    agent = LinearUCBAgent(env.time_step_spec(), env.action_spec(), alpha=alpha)

    @tf.function
    def play(step):
        after = env.step((chosen := agent.collect_policy.action(step)).action)
        agent.train(
            tf.nest.map_structure(lambda x: x[:, None], from_transition(step, chosen, after))
        )
        return after

    step = env.reset()
    while task.steps < STEPS:
        step = play(step)
    return task.regret


if __name__ == "__main__":
    print(json.dumps([lin_ucb(seed, float(sys.argv[1])) for seed in range(int(sys.argv[2]))]))
