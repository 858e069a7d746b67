"""A second `fit` continues the first."""

import copy
import csv
import functools
import gc
import pickle
import warnings

import cloudpickle
import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.vector import SyncVectorEnv

import agents_tk as atk
from agents_tk.buffers import memory_limits
from agents_tk.envs.batches.auto_reset import AutoReset, read_spec
from agents_tk.envs.reuse.guard import Guard
from agents_tk.envs.reuse.traces import trace
from agents_tk.envs.source import EnvSource
from tests import internals
from tests.helpers import all_weights, reused_agent, same_weights, small_agent, stub_agent
from tests.toy_envs import UNIT, Bandit, Counter, TensorCounter

LONG = functools.partial(Bandit, length=40)
PAY = 1.0


def returns(agent, env, steps=16, **options):
    return agent.fit(env, steps, epochs=1, verbose=0, **options).history["episode_return"][0]


@pytest.fixture(scope="module")
def agent():
    return stub_agent(LONG)


@pytest.mark.parametrize(
    ("make", "num_envs"),
    [
        (LONG, 1),
        (lambda: SyncVectorEnv([LONG] * 2), 2),
        (lambda: LONG, 2),
        (lambda: "Car-v0", 2),
    ],
)
@pytest.mark.slow
def test_short_fits_equal_one_long_one(make, num_envs, monkeypatch):
    entry_point = gymnasium.spec("MountainCar-v0").entry_point
    spec = gymnasium.envs.registration.EnvSpec("Car-v0", entry_point, max_episode_steps=40)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    results = []
    for calls in (3, 1):
        env = make()
        agent = reused_agent(EnvSource(env).spec, recurrent="gru", recurrent_units=2)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "The episodes")
            for call in range(calls):
                options = {} if call else {"num_envs": num_envs}
                score = returns(agent, env, 48 * num_envs // calls, **options)
        results.append(all_weights(agent))
        assert abs(score) == 40
    assert same_weights(*results)


@pytest.mark.parametrize(
    "use",
    [
        lambda env, _: env.reset(),
        lambda env, _: env.unwrapped.step(0),
        lambda env, _: env.close(),
        lambda env, _: setattr(env.unwrapped, "length", 50),
        lambda env, _: env.unwrapped.shown.fill(0),
        lambda env, agent: agent.evaluate(env, episodes=1),
    ],
)
def test_an_env_that_was_used_in_between_restarts_and_says_so(agent, use):
    env = gymnasium.wrappers.TimeLimit(LONG(), 99)
    returns(agent, env)
    use(env, agent)
    with pytest.warns(UserWarning, match="restarted before any had ended.*more `steps`"):
        returns(agent, env)
    assert env.unwrapped.time == 16


def test_a_pool_goes_on_though_it_is_also_a_single_env():
    envpool = pytest.importorskip("envpool")
    pool = envpool.make_gymnasium("Pendulum-v1", num_envs=2, max_episode_steps=20)
    (agent := stub_agent(pool)).fit(pool, 32, verbose=0)
    assert agent.fit(pool, 32, verbose=0).history["episode_length"] == [20]


def test_a_callback_that_steps_the_env_itself_restarts_it(agent):
    env = LONG()
    step = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: env.step(0))
    agent.fit(env, 32, callbacks=[step], verbose=0)
    assert env.time == 17


def test_going_back_to_a_checkpoint_restarts_the_episodes(agent, tmp_path):
    env, manager = LONG(), atk.CheckpointManager(tmp_path)
    returns(agent, env)
    manager.save_checkpoint(agent)
    returns(manager.load_checkpoint(agent), env)
    assert env.time == 16


def test_a_guarded_env_is_copied_and_pickled_as_ever_and_its_class_is_left_as_it_was():
    class Local(Counter):
        def step(self, action):
            return super().step(action)

    env, before = Local(), dict(vars(Local))
    env.reset()
    guard = Guard([env])
    copy.deepcopy(env).step(0)
    assert not guard.is_tripped()
    assert b"guard" not in (data := cloudpickle.dumps(env)).replace(b"guarded", b"")
    assert env.step(0)[0] == 1
    assert guard.is_tripped()
    del guard
    gc.collect()
    assert all(vars(Local).get(name) is before.get(name) for name in ("reset", "step", "close"))
    assert pickle.loads(data).step(0)[0] == 1


class Holder(Bandit):
    def __init__(self, thing=None):
        super().__init__()
        self.thing, self.rng, self.itself = thing, np.random.default_rng(), self.step


def test_a_function_is_judged_by_what_it_makes():
    def origins(make):
        return EnvSource(make, lasting=True).origins(2)

    def are_same(one, other):
        return None not in (first := origins(one)) and first == origins(other)

    logs, made, levels = [[], []], [], iter([0, 0, 0, 1])
    for make in [
        lambda: Holder({"table": np.arange(3), "rng": np.random.default_rng(0)}),
        lambda: Holder(logs[0]),
        lambda: Holder([[0.5] * 10**6, np.ones((300, 300)).T]),
        lambda: gymnasium.make("CartPole-v1"),
        lambda: gymnasium.wrappers.TransformReward(Holder(), lambda x: 2 * x),
        lambda: SyncVectorEnv([Holder] * 2),
    ]:
        assert are_same(make, make)
    for thing in (int, lambda x: np.full(3, x), np.random.default_rng, lambda x: lambda: x):
        assert not are_same(*(lambda x=x, thing=thing: Holder(thing(x)) for x in (0, 1)))
    # The envs of before would write to the wrong log.
    assert not are_same(lambda: Holder(logs[0]), lambda: Holder(logs[1]))
    for make in [
        lambda: Holder(next(levels)),
        lambda: made.append(Holder()) or made[-1],
        lambda: Holder(x for x in "no pickle"),
        lambda: gymnasium.make("CartPole-v1", render_mode="rgb_array"),
        lambda: SyncVectorEnv([Counter]),
        Counter,
    ]:
        assert not are_same(make, make)


class Paid(TensorCounter):
    def step(self, state, action, seed):
        state, observation, reward, *ends = super().step(state, action, seed)
        pay = tf.cond(seed[0] > 0, lambda: tf.constant(PAY), lambda: tf.constant(PAY))
        return state, observation, pay * reward, *ends


@pytest.mark.slow
def test_a_compiled_env_is_traced_again_only_if_it_has_changed(monkeypatch):
    agent = stub_agent(first := Paid())
    assert returns(agent, first, num_envs=1) == 3
    traced, first.length = agent.train_function, 9
    assert (returns(agent, Paid()), agent.train_function is traced) == (3, True)
    monkeypatch.setitem(globals(), "PAY", 0.0)
    agent.train_state.episodes.totals.clear()
    # Only the episode that was in progress has been paid, for its first two steps.
    assert returns(agent, Paid()) == pytest.approx(2 / 6)
    env = Paid()
    phase = atk.callbacks.Phase("longer", 16, lambda _: setattr(env, "length", 4))
    phases = atk.callbacks.Phases([atk.callbacks.Phase("first", 16), phase])
    agent.fit(env, 32, callbacks=[phases], verbose=0)
    assert agent.train_state.episodes.totals[-1] == (4, 0, 16, {})


def test_a_trace_tells_variables_apart_but_not_their_values():
    class Scaled(TensorCounter):
        def step(self, state, action, seed):
            state, observation, reward, *ends = super().step(state, action, seed)
            return state, observation, reward * tf.reduce_sum(env.scale), *ends

    def traced(scale):
        env.scale = scale
        return trace(AutoReset(env, read_spec(env), 2))

    env, variable = Scaled(), tf.Variable(1.0)
    first = traced(variable)
    variable.assign(2.0)
    assert first == traced(variable) != traced(tf.Variable(2.0))
    assert traced(tf.ones(999)) == traced(tf.ones(999)) != traced(tf.zeros(999))


@pytest.mark.slow
def test_a_game_of_ones_own_is_not_traced_again():
    agent = stub_agent(game := atk.envs.make("tictactoe"))
    returns(agent, game, num_envs=1)
    traced = agent.train_function
    returns(agent, game)
    assert agent.train_function is traced


@pytest.mark.slow
def test_epochs_and_the_number_of_envs_go_on_also_from_files(tmp_path, capsys):
    agent, manager = stub_agent(env := TensorCounter()), atk.CheckpointManager(tmp_path / "run")
    assert agent.fit(env, 64, num_envs=2, verbose=0).epoch == [0, 1]
    agent.save(tmp_path / "agent.keras")
    manager.save_checkpoint(agent)
    board = keras.callbacks.TensorBoard(tmp_path, update_freq="batch")
    assert agent.fit(env, 32, callbacks=[board], verbose=2).epoch == [2]
    assert ("Epoch 3/3" in capsys.readouterr().out, internals.batches_of(board)) == (True, 3)
    for loaded in keras.saving.load_model(tmp_path / "agent.keras"), manager.load_checkpoint(agent):
        history = loaded.fit(env, 1, verbose=0)
        assert (history.epoch, history.history["env_steps"]) == ([2], [96])
    agent.load_weights(tmp_path / "agent.keras")
    assert agent.train_state.epochs == 3


@pytest.mark.parametrize("in_a_new_agent", [False, True])
@pytest.mark.slow
def test_a_backup_resumes_a_later_call_with_its_rate(tmp_path, in_a_new_agent):
    def interrupt(epoch, logs):
        agent.optimizer.learning_rate = 0.5**epoch
        if epoch == 4:
            raise KeyboardInterrupt

    def fit(*callbacks):
        backup = keras.callbacks.BackupAndRestore(str(tmp_path))
        return agent.fit(env, 64, callbacks=[backup, *callbacks], verbose=0)

    agent = stub_agent(env := Counter())
    agent.fit(env, 32, verbose=0)
    with pytest.raises(KeyboardInterrupt):
        fit(keras.callbacks.LambdaCallback(interrupt))
    agent = stub_agent(env) if in_a_new_agent else agent
    history = fit()
    assert (history.epoch, history.history["env_steps"]) == ([4, 5], [80, 96])
    assert agent.learning_rates() == [0.5**3]


def test_loaded_weights_leave_the_settings_alone(tmp_path):
    env, path = Counter(action_space=UNIT), tmp_path / "old.weights.h5"
    old = small_agent(env, kind="SAC", learn_temperature=False, seed=1)
    old.save_weights(path)
    options = {"learning_rate": 0.25, "temperature": 0.5, "learn_temperature": False}
    agent = small_agent(env, kind="SAC", **options)
    agent.load_weights(path)
    assert same_weights(agent.trainable_weights, old.trainable_weights)
    assert agent.learning_rates() == [0.25]
    assert np.exp(agent.temperature.log.numpy()) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("learning_rate", r'set_parameter\("learning_rate"'),
        ("gamma", r'set_parameter\("discount"'),
        ("batch_size", r'set_parameter\("minibatches"'),
        ("hidden_units", "a new agent"),
        ("seed", "a new agent"),
    ],
)
def test_a_setting_cannot_be_assigned(agent, name, fix):
    with pytest.raises(AttributeError, match=fix):
        setattr(agent, name, 1)


@pytest.mark.slow
def test_a_rate_that_has_decayed_to_0_is_named_but_not_one_that_rises_from_0():
    agent = small_agent(env := Counter(), learning_rate=atk.schedules.Cyclic(0, 0.1, 32))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The learning rate")
        returns(agent, env, 32)
    agent.set_parameter("learning_rate", atk.schedules.Linear(0.1, 0, 32))
    with pytest.warns(UserWarning, match="The learning rate is 0") as caught:
        returns(agent, env)
    assert caught[0].filename == __file__


def test_a_fit_of_the_critic_alone_says_so():
    agent = stub_agent(env := Counter(), critic_warmup_steps=16)
    with pytest.warns(UserWarning, match="all warm-up, and has trained only the critic"):
        returns(agent, env)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This `fit`")
        returns(agent, env)


@pytest.mark.slow
def test_a_warm_up_has_no_losses_and_callbacks_wait_for_them(tmp_path):
    agent = small_agent(env := Counter(), kind="DQN", warmup_steps=48)
    with pytest.warns(UserWarning, match="all warm-up, and has made no update"):
        assert "loss" not in agent.fit(env, 16, verbose=1).history
    callbacks = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TerminateOnNaN(),
        keras.callbacks.EarlyStopping("loss"),
        keras.callbacks.ReduceLROnPlateau("loss"),
        keras.callbacks.ModelCheckpoint(
            tmp_path / "best{epoch}.keras", "loss", save_best_only=True
        ),
        keras.callbacks.ModelCheckpoint(tmp_path / "{loss}.weights.h5", save_weights_only=True),
        atk.callbacks.Checkpoint(tmp_path / "run", monitor="loss", mode="min"),
        atk.callbacks.TargetReturn(99, monitor="loss"),
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        (loss,) = agent.fit(env, 32, callbacks=callbacks, verbose=0).history["loss"]
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [row["loss"] for row in rows] == ["NA", str(loss)]
    best = [*tmp_path.glob("best*"), *tmp_path.glob("run/best/*-step-*")]
    assert [path.name for path in best] == ["best3.keras", "000001-step-48"]


@pytest.mark.slow
def test_a_checkpoint_resumes_with_its_replay_in_another_number_of_envs(tmp_path):
    for num_envs in (2, 4):
        agent, callbacks = small_agent(LONG, kind="DQN"), [atk.callbacks.Checkpoint(tmp_path)]
        agent.fit(LONG, 16 * num_envs, num_envs=num_envs, callbacks=callbacks, verbose=0)
    assert agent.replay_buffer().size() == agent.env_steps.numpy() == 96


@pytest.mark.slow
def test_what_cannot_fit_is_refused_and_nothing_is_made_or_lost(agent, monkeypatch):
    made, learner = [], small_agent(LONG, kind="DQN")
    with pytest.raises(ValueError, match=r"`num_envs` of 10,000,000,000 .* Lower them"):
        agent.fit(lambda: made.append(0) or LONG(), 1, num_envs=10**10)
    assert made == [0]
    returns(learner, LONG, num_envs=1)
    monkeypatch.setattr(memory_limits, "free_host_bytes", lambda: 10_000)
    with pytest.raises(ValueError, match="Go on with 1 env"):
        learner.fit(LONG, 1, num_envs=2)
    assert learner.replay_buffer().size() == 16
