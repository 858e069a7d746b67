"""The user's own figures, from `info` to the logs."""

import csv
import functools
import math

import gymnasium
import keras
import numpy as np
import pettingzoo
import pytest
import tensorflow as tf
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import agents_tk as atk
from agents_tk.collectors.player import Share
from agents_tk.collectors.worker import serialize_setup
from agents_tk.envs.batches import infos, tensor_infos
from agents_tk.envs.figures import InfoKeys
from agents_tk.envs.options import with_options
from agents_tk.envs.source import EnvSource
from tests import internals
from tests.helpers import reused_agent, stub_agent
from tests.toy_envs import TWO, Counter

KEYS = {"sales": "sum", "stock": "mean", "parts/peak": "max", "time": "last", "bonus": "sum"}
# An episode has the times 1 to 4, and each figure is worked out by hand from `report`.
EXPECTED = {
    "info/sales": 10,
    "info/stock": -2.5,
    "info/parts/peak": -1,
    "info/time": 4,
    "info/bonus": 7,
    "success_rate": 1,
}


def report(time):
    return {"sales": time, "stock": -1.0 * time, "parts": {"peak": -1.0 - (time - 2.0) ** 2}}


class Shop(Counter):
    def __init__(self, length=4, more=None):
        super().__init__(length)
        self.more = more or {}

    def reset(self, **options):
        return super().reset(**options)[0], {"sales": 1000, "is_success": False}

    def step(self, action):
        *result, _ = super().step(action)
        info = report(self.time) | {"time": np.float32([self.time]), "note": "text"} | self.more
        return *result, info | ({"bonus": 7, "is_success": True} if result[2] else {})


class TensorShop(atk.TensorEnv):
    observation_space, action_space = Counter.observation_space, TWO

    def reset(self, batch_size, seed):
        return tf.zeros(batch_size), tf.zeros((batch_size, 1))

    def step(self, state, action, seed):
        return state + 1, state[:, None] + 1, 1.0, state == 3, False

    def step_info(self, state):
        is_last = state == 4
        own = {"time": state, "bonus": tf.where(is_last, 7.0, np.nan), "is_success": is_last}
        return report(state) | own


def vector(mode):
    return functools.partial(SyncVectorEnv, [Shop] * 3, autoreset_mode=mode)


ENVS = {
    "single": Shop,
    **{mode.name: vector(mode) for mode in AutoresetMode},
    "compiled": atk.envs.TimeLimit(TensorShop(), 9),
    "mixed": atk.envs.mix([TensorShop(), atk.envs.ClipReward(TensorShop())]),
}


def figures_in(logs, prefix=""):
    return {name: np.ravel(logs[prefix + name])[-1] for name in EXPECTED}


@pytest.mark.parametrize("kind", ENVS)
def test_every_kind_of_env_gives_the_same_figures(kind):
    scores = atk.evaluate("random", ENVS[kind], episodes=5, info_keys=KEYS)
    assert figures_in(scores) == EXPECTED


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["single", "NEXT_STEP", "SAME_STEP", "compiled"])
def test_training_and_validation_log_them_though_episodes_span_rollouts(kind):
    agent, env = stub_agent(Shop, xla=kind == "compiled", rollout_length=3), ENVS[kind]
    options = {"info_keys": KEYS, "validation_env": env, "validation_episodes": 2}
    logs = agent.fit(env, 45, num_envs=3, epochs=2, verbose=0, **options).history
    assert figures_in(logs) == figures_in(logs, "val_") == EXPECTED
    # Episodes that were followed in another way must not count.
    logs = agent.fit(env, 18, epochs=1, verbose=0, info_keys=KEYS | {"sales": "max"}).history
    assert logs["info/sales"] == [4]
    logs = agent.fit(env, 18, epochs=1, verbose=0).history
    assert (logs["success_rate"], "info/sales" in logs) == ([1], False)


@pytest.mark.slow
def test_your_own_loop_logs_them():
    agent, env = reused_agent(Counter), Shop()
    agent.collect(env, 6)
    assert figures_in(agent.train_on_rollout(agent.collect(env, 8, info_keys=KEYS))) == EXPECTED


def test_each_agent_of_a_parallel_env_has_its_own():
    class Shops(pettingzoo.ParallelEnv):
        possible_agents = ("a", "b")

        def observation_space(self, agent):
            return Counter.observation_space

        def action_space(self, agent):
            return TWO

        def reset(self, seed=None, options=None):
            self.agents, self.shops = ["a", "b"], {"a": Shop(2), "b": Shop(4)}
            return {name: shop.reset()[0] for name, shop in self.shops.items()}, {}

        def step(self, actions):
            results = {name: self.shops[name].step(0) for name in self.agents}
            self.agents = [name for name, result in results.items() if not result[2]]
            return [{name: x[part] for name, x in results.items()} for part in range(5)]

    found = atk.evaluate("random", Shops(), episodes=2, info_keys=KEYS, per_episode=True)
    assert (found["info/sales"].tolist(), found["success_rate"].tolist()) == ([3, 10], [1, 1])


@pytest.mark.slow
def test_a_worker_gets_the_options_and_the_keys(monkeypatch):
    monkeypatch.setattr(keras.config, "enable_unsafe_deserialization", lambda: None)
    agent, env = reused_agent(Counter), with_options(Shop, {"length": 3})
    setup = serialize_setup(
        agent, EnvSource(env, info_keys={"sales": "sum"}), Share(2, 7, True, False)
    )
    rollout = internals.set_up_worker(setup, [0], agent.policy).play()
    assert rollout.figures.tolist() == [[24, 4], [4, 4]]


def test_both_ways_of_summing_up_agree_with_a_plain_loop(monkeypatch):
    monkeypatch.setattr(infos, "_MOST_PENDING", 100)
    keys = InfoKeys({how: how for how in ("sum", "mean", "max", "last")})
    generator, tracker = np.random.default_rng(0), infos.FigureTracker(keys, 3)
    running, seen = tensor_infos.start(keys, 3), [[], [], []]
    expected, compiled, found = ([[], [], []] for _ in range(3))
    for step in range(80):
        values = generator.integers(-9, 3, 3) + np.where(generator.random(3) < 0.3, np.nan, 0)
        ended = generator.random(3) < 0.25
        columns = np.float32(np.repeat(values[:, None], 5, 1) * [1, 1, 1, 1, np.nan])
        tracker.add_columns(columns, ended)
        running, done = tensor_infos.follow(keys, running, columns, ended)
        for env in range(3):
            seen[env] += [] if np.isnan(values[env]) else [values[env]]
            if ended[env]:
                x, seen[env] = seen[env], []
                rest = [np.mean(x), max(x), x[-1]] if x else [np.nan] * 3
                expected[env].append([sum(x), *rest, np.nan])
                compiled[env].append(done[env].numpy())
        if step % 40 == 39:
            for env, row in zip(*tracker.take(), strict=True):
                found[env].append(row)
    for env in range(3):
        np.testing.assert_allclose(found[env], expected[env])
        np.testing.assert_allclose(compiled[env], expected[env], rtol=1e-6)


class SilentInFailure(Counter):
    episodes = 0

    def step(self, action):
        *result, _ = super().step(action)
        self.episodes += result[2]
        return *result, {"is_success": True} if result[2] and self.episodes % 4 == 0 else {}


def test_an_episode_that_says_nothing_of_success_has_failed():
    scores = atk.evaluate("random", SilentInFailure(), episodes=8, per_episode=True)
    assert scores["success_rate"].tolist() == [0, 0, 0, 1] * 2
    logs = reused_agent(Counter).fit(SilentInFailure(2), 16, verbose=0).history
    assert logs["success_rate"] == [0.25]
    assert "success_rate" not in atk.evaluate("random", Counter)


@pytest.mark.parametrize(
    ("env", "keys", "message"),
    [
        (Shop, {"profit": "sum"}, r"has no 'profit'\. It has \['bonus', 'is_success', 'note'"),
        (Shop(math.inf), {"stocks": "sum"}, "has no 'stocks'. Did you mean `stock`"),
        (vector("NextStep"), {"sale": "sum"}, "has no 'sale'. Did you mean `sales`"),
        (TensorShop(), {"sale": "sum"}, "has no 'sale'. Did you mean `sales`"),
        ("tests.toy_envs:Counter", {"a": "sum"}, "has no 'a'. It has no keys"),
        (Shop, {"note": "last"}, r"step 1: `info\['note'\]` must be one number. Received: 'text'"),
        (vector("NextStep"), {"note": "last"}, r"`info\['note'\]` must be one number"),
        (Shop(more={"a": [1, 2]}), {"a": "sum"}, r"`info\['a'\]` must be one number"),
        (Shop, {"parts": "sum"}, "as in 'parts/peak'"),
        (TensorShop(), {"parts": "sum"}, "as in 'parts/peak'"),
        (Shop, ["sales"], "must say how to sum up each key"),
    ],
)
def test_a_bad_key_is_named_before_anything_is_learnt(env, keys, message):
    agent = reused_agent(Counter)
    count = {"num_envs": 1} if isinstance(env, type | str) else {}
    with pytest.raises(ValueError, match=message):
        agent.fit(env, 10**6, info_keys=keys, verbose=0, **count)
    assert agent.env_steps.numpy() == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_any_figure_can_be_monitored_though_the_first_epoch_has_none(tmp_path):
    env, agent = gymnasium.wrappers.TimeLimit(Shop(20), 99), reused_agent(Counter)
    checkpoint = atk.callbacks.Checkpoint(tmp_path / "run", monitor="info/sales", mode="min")
    callbacks = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.EarlyStopping("success_rate", mode="max", patience=2),
        checkpoint,
    ]
    agent.fit(env, 160, info_keys={"sales": "sum"}, callbacks=callbacks, verbose=0)
    with (tmp_path / "log.csv").open() as file:
        assert [row["info/sales"] for row in csv.DictReader(file)] == ["NA", *["210.0"] * 3]
    assert "success_rate" in (tmp_path / "log.csv").read_text()
    assert checkpoint.manager.load_checkpoint(best=True).env_steps.numpy() == 64
    logs = checkpoint.manager.load_checkpoint().train_state.episodes.logs(
        InfoKeys({"sales": "sum"})
    )
    assert (logs["info/sales"], logs["success_rate"]) == (210, 1)


@pytest.mark.slow
def test_what_validation_has_yet_to_meet_ends_no_run(tmp_path):
    checkpoint = atk.callbacks.Checkpoint(tmp_path, monitor="val_success_rate")
    options = {
        "info_keys": {"bonus": "sum"},
        "validation_env": Counter(),
        "callbacks": [checkpoint],
    }
    with pytest.warns(UserWarning, match="not reported 'bonus'|no success rate yet") as caught:
        logs = reused_agent(Counter).fit(Shop(), 32, verbose=0, **options).history
    assert (logs["info/bonus"], logs["val_info/bonus"]) == ([7, 7], [0, 0])
    assert len({str(x.message) for x in caught}) == 2


def test_a_vector_env_that_may_have_cut_off_fractions_is_named():
    class Costly(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"cost": 0.7 if self.time == 2 else 0}

    with pytest.warns(UserWarning, match=r"`info\['cost'\]` changes its type"):
        atk.evaluate("random", SyncVectorEnv([Costly] * 2), episodes=2, info_keys={"cost": "sum"})
