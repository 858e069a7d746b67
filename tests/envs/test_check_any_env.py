import json
import re

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation
from pettingzoo.classic import rps_v2, tictactoe_v3

from agents_tk.envs import TicTacToe, check_env
from tests.forking import forked
from tests.toy_envs import Masked, Sabotaged, TensorCounter


class Walk(gymnasium.Env):
    """Is sound, unless it is given one of the `mistake`s below."""

    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Discrete(2)

    def __init__(self, mistake=None):
        self.mistake, self.place = mistake, np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        seeds = {"ignores seed": None, "fixed seed": 7, "seeds again": seed or 0}
        super().reset(seed=seeds.get(self.mistake, seed))
        self.time, self.place[:] = 0, self.np_random.uniform(-1, 1, 2)
        return self.show(), {}

    def step(self, action):
        self.time += 1
        self.place += 0.01 * (1 if self.mistake == "ignores action" else action)
        reward = 0.0 if self.mistake == "no reward" else float(self.place[0])
        info = {"name": "walk", "cost": {"fuel": 2}} | ({"last": 1.5} if self.time == 5 else {})
        return self.show(), reward, False, self.time == 5 and self.mistake != "endless", info

    def show(self):
        self.place[1] *= self.mistake != "constant element"
        return self.place if self.mistake == "reuses array" else self.place.copy()


class NoOptions(Walk):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class NeverLegal(Walk):
    action_space = spaces.Discrete(3)

    def action_masks(self):
        return [True, True, False]


class Own(gymnasium.Wrapper):
    """Makes a library's env the user's, so that nothing in it is excused."""


def vector(mode, mistake=None):
    return SyncVectorEnv([lambda: Walk(mistake)] * 2, autoreset_mode=mode)


def broken(**changes):
    names = "observation", "reward", "terminated", "truncated", "info"
    return Sabotaged(
        Walk(), 3, lambda *x: tuple((dict(zip(names, x, strict=True)) | changes).values())
    )


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_the_report_describes_a_sound_env(mode):
    report = check_env(vector(mode) if mode else Walk, steps=120)
    assert (report.faults, report.warnings, report.notes) == ([], [], [])
    # One step in six is spent on a reset, and counts for nothing.
    steps = {None: 480, AutoresetMode.NEXT_STEP: 200}.get(mode, 240)
    assert (report.steps, report.episodes) == (steps, {"terminated": 0, "truncated": steps // 5})
    assert report.episode_length == {"mean": 5, "std": 0, "min": 5, "max": 5}
    assert report.episode_return["mean"] == pytest.approx(5 * report.reward["mean"])
    counts = {key: (x["mean"], x["count"]) for key, x in report.info.items()}
    assert counts == {"cost/fuel": (2, steps), "last": (1.5, steps // 5)}
    assert "float32[2] in -9 to 9" in str(report)
    assert report.steps_per_second > 0


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: Walk("ignores seed"), "same seed and actions gave other results.*Gymnasium's"),
        (lambda: Walk("fixed seed"), "seeds the env with a fixed number"),
        (lambda: Walk("seeds again"), "do not seed it again"),
        (lambda: Walk("ignores action"), "whether `step` uses its action"),
        (lambda: Walk("no reward"), "reward was 0 in all 400 steps"),
        (lambda: Walk("constant element"), r"`observation` never changed at \[1\]"),
        (lambda: Walk("endless"), "No episode has ended in 1,000 steps"),
        (lambda: FrameStackObservation(Walk("reuses array"), 2), "are overwritten"),
        (lambda: vector("NextStep", "ignores seed"), "same seed and actions gave other"),
        (NoOptions, "does not provide an `options`"),
        (NeverLegal, r"entries \[2\] were never True"),
    ],
)
def test_a_likely_mistake_is_the_only_warning(env, message):
    (warning,) = check_env(env, steps=100).warnings
    assert re.search(message, warning)


def test_an_env_that_resets_itself_is_noticed():
    class Eager(Walk):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed) if seed is not None else (self.show(), {})

        def step(self, action):
            observation, *rest = super().step(action)
            return super().reset()[0] if self.time == 5 else observation, *rest

    assert "was the first of the next" in check_env(Eager, steps=100).warnings[0]


def test_a_reused_array_is_only_a_note_where_it_is_copied():
    report = check_env(Walk, 100, env_options={"mistake": "reuses array"})
    assert (report.warnings, len(report.notes)) == ([], 1)
    assert "the same array" in report.notes[0]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (broken(observation=np.float32([0, 10])), "step 3: `observation` is 10.0, outside its"),
        (broken(observation=np.zeros(3)), "step 3: `observation` must have shape"),
        (broken(reward=np.nan), "step 3: `reward` must be finite"),
        (Sabotaged(Masked(), 2, lambda *x: (*x[:4], {"action_mask": [0] * 3})), "allows no action"),
        (Sabotaged(Walk(), 2, lambda *x: x[:4]), "old Gym's API"),
        (Sabotaged(Walk(), 2, lambda *_: {}["level"]), r"KeyError at .*any_env.py:\d+: 'level'"),
        ("tcp://127.0.0.1:0", "nothing to play"),
    ],
)
def test_a_fault_is_raised(env, message):
    with pytest.raises(ValueError, match=message):
        check_env(env, steps=10)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Taxi-v4", "MountainCar-v0"])
def test_a_sound_env_raises_no_alarm(name):
    assert check_env(lambda: Own(gymnasium.make(name)), steps=250).warnings == []


def test_a_sparse_reward_is_only_a_note_in_a_librarys_env():
    def make():
        return gymnasium.make("FrozenLake-v1", desc=["SF", "FH"])

    stock = check_env(make, steps=100)
    assert stock.warnings == []
    assert stock.notes == check_env(lambda: Own(make()), 100).warnings
    assert "reward was 0" in stock.notes[0]


def test_petting_zoo_is_played_legally():
    turns, together = check_env(tictactoe_v3.env, 30), check_env(rps_v2.parallel_env, 30)
    assert turns.legal_choices["max"] == 9 > turns.legal_choices["min"]
    assert (together.num_envs, together.reward["mean"]) == (2, 0)


@pytest.mark.slow
def test_a_compiled_env_has_a_report_too():
    env = TensorCounter()
    env.step_info = lambda time: {"time": time, "pair": tf.stack([time, time], 1)}
    report = check_env(env, steps=9)
    assert (report.episode_length["mean"], list(report.info)) == (3, ["time"])
    assert (report.info["time"]["mean"], report.info["time"]["max"]) == (2, 3)
    assert "reward was 1 in all 117 steps" in report.warnings[0]


def test_a_game_must_have_two_players():
    game = TicTacToe()
    game.player = lambda state: TicTacToe.player(game, state) + 1
    with pytest.raises(ValueError, match="`player` must give 0 or 1"):
        check_env(game, steps=1)


@pytest.mark.slow
def test_the_command_fails_only_at_a_fault(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tests.envs.test_check_any_env import Walk, broken\n"
        "def make(reward):\n    print('chatter')\n    return broken(reward=float(reward))\n"
    )

    def check(*flags):
        return forked("-m", "agents_tk", "check", *flags, "--steps", 100, cwd=tmp_path, check=False)

    warned = check("mine:Walk", "--env-option", "mistake=no reward")
    assert (warned.returncode, "warning: The reward was 0" in warned.stdout) == (0, True)
    failed = check("mine:make", "--env-option", "reward=1e30", "--json")
    report = json.loads(failed.stdout)
    assert (failed.returncode, report["steps"]) == (1, 8)
    assert "`reward` must be finite" in report["faults"][0]
