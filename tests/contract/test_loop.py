"""What `fit` promises, whatever the algorithm."""

import gc
import math
import weakref

import keras
import numpy as np
import pytest

from tests.contract.conftest import kits
from tests.helpers import all_weights, same_weights
from tests.toy_envs import Counter, Sabotaged


@kits("DQN", slow=["PPO"])
@pytest.mark.slow
def test_a_nan_reward_is_named_and_leaves_the_agent_able_to_go_on(kit):
    def spoil(observation, _, *rest):
        return observation, np.nan, *rest

    env = Sabotaged(Counter(action_space=kit.action_space), 21, spoil)
    agent, kept = kit.agent(env), []
    keep = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: kept.append(all_weights(agent)))
    with pytest.raises(ValueError, match="Env 0, step 21: `reward` must be finite"):
        agent.fit(env, 48, epochs=3, callbacks=[keep], verbose=0)
    assert same_weights(kept[-1], all_weights(agent))
    assert np.isfinite(agent.fit(env, 160, verbose=0).history["loss"]).all()


@kits("PPO", "TD3", slow=["DQN", "PQN", "SAC", "IMPALA"])
def test_an_env_that_never_ends_under_run_eagerly(kit):
    env = Counter(length=math.inf, action_space=kit.action_space)
    agent = kit.agent(env, rollout_length=4, **{"updates_per_step": 1 / 4} if kit.replays else {})
    agent.compile(run_eagerly=True)
    before = [weight.numpy() for weight in agent.trainable_weights]
    assert agent.fit(env, 12, verbose=0).history["episode_return"] == [-math.inf] * 3
    assert not same_weights(before, agent.trainable_weights)
    with pytest.warns(UserWarning, match="had not ended after 7 steps"):
        assert agent.evaluate(env, episodes=1, max_episode_steps=7)["episode_length"] == 7


@kits(slow=["PQN", "SAC"])
def test_mixed_precision_and_a_schedule_train(kit):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        agent = kit.agent(learning_rate=keras.optimizers.schedules.CosineDecay(1e-3, 100))
    finally:
        keras.config.set_dtype_policy("float32")
    before = [weight.numpy() for weight in agent.trainable_weights]
    assert np.isfinite(agent.fit(kit.env, 2048, verbose=0).history["loss"]).all()
    assert not same_weights(before, agent.trainable_weights)


@kits(slow=["PPO", "TD3"])
def test_a_multi_optimizer_gives_each_network_its_own_rate(kit):
    agent = kit.agent()
    frozen = agent.trainable_weights[:2]
    still, moving = keras.optimizers.SGD(0.0, name="still"), keras.optimizers.Adam(name="moving")
    choose = lambda weight: still if any(weight is one for one in frozen) else moving  # noqa: E731
    agent.compile(keras.optimizers.MultiOptimizer(choose), jit_compile=False)
    before = [weight.numpy() for weight in agent.trainable_weights]
    agent.fit(kit.env, 1, verbose=0)
    moved = [
        not np.array_equal(*pair) for pair in zip(before, agent.trainable_weights, strict=True)
    ]
    assert moved == [False] * 2 + [True] * (len(before) - 2)


@kits(slow=["PPO", "SAC"])
def test_a_dropped_agent_is_freed(kit):
    agent = kit.agent()
    agent.fit(kit.env, 1, verbose=0)
    agent.act(np.zeros(agent.spec.observation.shape))
    references = [weakref.ref(agent), weakref.ref(agent.policy)]
    del agent
    gc.collect()
    assert [reference() for reference in references] == [None, None]
