"""TF-Agents' PPO, with its step driver and its minibatch updates each in a `tf.function`."""

import tensorflow as tf
from tf_agents.agents.ppo.ppo_clip_agent import PPOClipAgent
from tf_agents.drivers.dynamic_step_driver import DynamicStepDriver
from tf_agents.environments import BatchedPyEnvironment, TFPyEnvironment, suite_gym
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.networks.value_network import ValueNetwork
from tf_agents.replay_buffers import TFUniformReplayBuffer
from tf_agents.trajectories import restart
from tf_agents.utils import common


def start(work, seed):
    tf.keras.utils.set_random_seed(seed)
    envs = [suite_gym.load(work.env) for _ in range(work.num_envs)]
    for index, env in enumerate(envs):
        env.seed(seed * work.num_envs + index)
    env = TFPyEnvironment(BatchedPyEnvironment(envs, multithreading=False))
    layers = {"fc_layer_params": work.units, "activation_fn": tf.tanh}
    agent = PPOClipAgent(
        env.time_step_spec(),
        env.action_spec(),
        tf.keras.optimizers.Adam(work.learning_rate, epsilon=1e-5),
        ActorDistributionNetwork(env.observation_spec(), env.action_spec(), **layers),
        ValueNetwork(env.observation_spec(), **layers),
        importance_ratio_clipping=0.2,
        gradient_clipping=0.5,
        discount_factor=work.discount,
        lambda_value=work.gae_lambda,
        use_gae=True,
        use_td_lambda_return=True,
        normalize_observations=False,
        normalize_rewards=False,
        # Its own epochs have no minibatches. These are the settings of its `PPOLearner`.
        num_epochs=1,
        compute_value_and_advantage_in_train=False,
        update_normalizers_in_train=False,
    )
    agent.initialize()
    buffer = TFUniformReplayBuffer(agent.collect_data_spec, work.num_envs, work.rollout)
    # The driver takes any reset steps on top of those it counts, so it is bounded by passes.
    driver = DynamicStepDriver(env, agent.collect_policy, [buffer.add_batch], num_steps=work.steps)
    collect = common.function(lambda step: driver.run(step, maximum_iterations=work.rollout)[0])

    @tf.function
    def learn():
        rollout = agent.preprocess_sequence(buffer.gather_all())
        buffer.clear()
        rows = tf.nest.map_structure(lambda x: tf.reshape(x, (-1, 1, *x.shape[2:])), rollout)
        orders = tf.argsort(tf.random.uniform((work.epochs, work.steps)))
        for chosen in tf.reshape(orders, (work.updates, work.batch)):
            agent.train(tf.nest.map_structure(lambda x, at=chosen: tf.gather(x, at), rows))

    step = env.reset()

    def train(steps):
        nonlocal step
        for _ in range(steps // work.steps):
            step = collect(step)
            learn()

    choose = common.function(lambda x: agent.policy.action(restart(x, x.shape[0])).action)
    return train, lambda observations: choose(tf.constant(observations)).numpy()
