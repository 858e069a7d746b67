"""Training under a strategy, which must be made before TensorFlow has started."""

import json
import os
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import agents_tk as atk
from agents_tk.collectors.player import Player, Share
from agents_tk.envs.source import EnvSource
from tests.helpers import all_weights, assert_nests_close, small_agent
from tests.toy_envs import Counter, Cue, Sabotaged, Vault


def local():
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    for kind, env, settings in [
        ("PPO", Vault, {"recurrent": "gru", "minibatches": 2, "target_kl": 1.0}),
        ("DQN", lambda: Cue(True), {"recurrent": "gru", "prioritized": True, "n_step": 2}),
        ("TD3", "Pendulum-v1", {"target_noise": 0.0}),
    ]:
        with strategy.scope():
            two = small_agent(env, "auto", kind, **settings)
        one, length = small_agent(env, False, kind, **settings), two.prepare(4)
        one.prepare(4)
        rollout = Player(one.policy, EnvSource(env), Share(4, length, False, False), [0]).play()
        # Unequal weights, which a plain mean of the replicas' means would get wrong.
        valid = np.random.default_rng(0).random((length, 4)) < [0.5, 1, 0.9, 1]
        rollout = rollout._replace(transitions=rollout.transitions._replace(valid=valid))
        rollout = tf.nest.map_structure(tf.constant, rollout)
        logs = [
            tf.function(x.learn, autograph=False)(rollout, tf.constant([1, 2])) for x in (one, two)
        ]
        assert_nests_close(two.get_weights(), one.get_weights(), 1e-5)
        assert float(logs[1][1][0]) == pytest.approx(float(logs[0][1][0]), rel=1e-4)
        assert int(two.optimizer.iterations.numpy()) == 4
        print(kind, "agrees")

    with strategy.scope():
        agent = atk.PPO("CartPole-v1", seed=0, rollout_length=16, update_epochs=1)
        history = agent.fit("CartPole-v1", 512, verbose=0).history
        with pytest.raises(ValueError, match="cannot share the statistics"):
            atk.PPO("CartPole-v1", encoder=keras.layers.BatchNormalization())
    assert history["env_steps"] == [256, 512]
    assert agent.policy.normalizer.count.numpy() == 512
    assert agent.compile_report()["compiler"] == "XLA for each update"
    assert all(np.array_equal(*weight.value.values) for weight in agent.weights)
    with pytest.raises(ValueError, match="made outside the strategy's scope"):
        agent.compile(keras.optimizers.SGD())
    with pytest.raises(ValueError, match="multiple of 2"):
        agent.fit("CartPole-v1", 1, num_envs=3)


def process(index, *ports):
    cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
    task = {"type": "worker", "index": (index := int(index))}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        agent = atk.PPO("CartPole-v1", seed=7 * index, update_epochs=5, learning_rate=3e-3)
    # Only the second process knows when to stop.
    stop = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: setattr(agent, "stop_training", index and epoch == 2)
    )
    callbacks = [atk.callbacks.Checkpoint("checkpoints"), stop]
    agent.fit("CartPole-v1", 81_920, callbacks=callbacks, verbose=0)
    np.savez(f"weights-{index}.npz", *all_weights(agent))
    agent.export("policy")
    agent.save(f"agent-{index}.keras")

    with strategy.scope():
        agent = small_agent(Counter)
    env = Sabotaged(Counter(), 20 if index else 0, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError if index else ConnectionError):
        agent.fit(env, 1000, verbose=0)


if __name__ == "__main__":
    process(*sys.argv[1:]) if sys.argv[1:] else local()
