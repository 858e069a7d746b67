"""Small envs whose right answers are known."""

import copy
import math

import gymnasium
import numpy as np
import tensorflow as tf
from gymnasium import spaces

import agents_tk as atk

UNIT = spaces.Box(-1, 1, (1,))
TWO = spaces.Discrete(2)


def draw(space):
    """Returns what `space.sample()` would, and sooner for the commonest space."""
    if isinstance(space, spaces.Box) and space.shape == (1,) and space.dtype == np.float32:
        low, high = space.low.item(), space.high.item()
        if math.isfinite(high - low):
            return np.float32([space.np_random.uniform(low, high)])
    return space.sample()


class Bandit(gymnasium.Env):
    """Shows random observations, pays `reward(observation, action)`, and checks each action."""

    def __init__(self, observation_space=UNIT, action_space=TWO, reward=None, length=1):
        # A space has its own generator, so each env needs its own copy.
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = action_space
        self.reward = reward or (lambda observation, action: 1.0)
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        self.shown = draw(self.observation_space)
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = float(self.reward(self.shown, action))
        self.time += 1
        self.shown = draw(self.observation_space)
        return self.shown, reward, self.time == self.length, False, {}


class Counter(gymnasium.Env):
    """Shows the time, pays 1 a step, and ends after `length` steps in the ways asked for."""

    observation_space = spaces.Box(0, np.inf, (1,))

    def __init__(self, length=3, terminate=True, truncate=False, show_time=True, action_space=TWO):
        self.action_space = action_space
        self.length, self.terminate, self.truncate = length, terminate, truncate
        self.show_time = show_time
        self.total_steps = 0
        self.closed = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.time < self.length, "stepped after the end"
        self.time += 1
        self.total_steps += 1
        ended = self.time == self.length
        observation = np.float32([self.time * self.show_time])
        return observation, 1.0, ended and self.terminate, ended and self.truncate, {}

    def close(self):
        self.closed = True


class Days(Counter):
    """Walks through its scenarios whatever the seed, and plays each `repeats` times."""

    def __init__(self, repeats=1):
        super().__init__()
        self.repeats, self.resets = repeats, 0

    def reset(self, **options):
        self.length, self.resets = 1 + self.resets // self.repeats, self.resets + 1
        return super().reset(**options)


class Sabotaged(gymnasium.Wrapper):
    """Passes the result of step number `at` through `change`."""

    def __init__(self, env, at, change):
        super().__init__(env)
        self.at, self.change, self.steps = at, change, 0

    def step(self, action):
        self.steps += 1
        result = self.env.step(action)
        return self.change(*result) if self.steps == self.at else result


class Masked(gymnasium.Env):
    """One of three actions is illegal, and would pay best. The last mask is all False."""

    action_space = spaces.Discrete(3)

    def __init__(self, route="info"):
        self.route = route
        self.observation_space = UNIT
        if route == "observation":
            self.observation_space = spaces.Dict(value=UNIT, action_mask=spaces.MultiBinary(3))
        if route == "method":
            self.action_masks = lambda: self.mask.tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._show()

    def step(self, action):
        assert self.mask[action], "illegal action"
        reward = float(action == np.flatnonzero(self.mask)[-1])
        self.time += 1
        observation, info = self._show()
        return observation, reward, self.time == 4, False, info

    def _show(self):
        self.mask = (np.arange(3) != self.np_random.integers(3)) & (self.time < 4)
        observation = np.zeros(1, np.float32)
        if self.route == "observation":
            return {"value": observation, "action_mask": self.mask.astype(np.int8)}, {}
        return observation, {"action_mask": self.mask} if self.route == "info" else {}


class Cue(gymnasium.Env):
    """The first step shows a cue near 1000, and the third pays for answering it.

    Discrete answers come with a mask, which hides one of two wrong ones.
    """

    observation_space = spaces.Dict(
        pressure=spaces.Box(990, 1010, (1,), np.float64), clock=spaces.Discrete(4, start=1)
    )

    def __init__(self, discrete):
        self.discrete = discrete
        self.action_space = spaces.Discrete(4, start=10) if discrete else spaces.Box(2, 7, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, int(self.np_random.integers(2))
        return self._show()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert not self.discrete or self.mask[action - 10], "illegal action"
        self.time += 1
        score = (
            action - 10 == self.cue if self.discrete else 1 - abs(action[0] - 3 - 3 * self.cue) / 3
        )
        observation, info = self._show()
        return observation, float(score) * (self.time == 3), self.time == 3, False, info

    def _show(self):
        self.mask = np.arange(4) != self.np_random.integers(2, 4)
        pressure = np.array([1000.0 + (2 * self.cue - 1) * (self.time == 0)])
        info = {"action_mask": self.mask} if self.discrete else {}
        return {"pressure": pressure, "clock": self.time + 1}, info


class Vault(gymnasium.Env):
    """Nesting, a mask, memory, a hybrid action and large observations, all at once.

    The first step shows a cue. In the fourth, the cue's door pays 1, and so does the cue's dial
    setting (3 or 6). Doors 2 and 3 are traps, and one of them is always masked.
    """

    observation_space = spaces.Dict(
        pressure=spaces.Box(990, 1010, (2,), np.float64),
        clock=spaces.Tuple((spaces.Discrete(5, start=1), spaces.Box(0, 1, ()))),
    )
    action_space = spaces.Dict(dial=spaces.Box(2, 7, (1,)), door=spaces.Discrete(4))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, int(self.np_random.integers(2))
        return self._show()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert self.mask[action["door"]], "illegal action"
        self.time += 1
        reward = 0.0
        if self.time == 4:
            reward = (
                (action["door"] == self.cue) + 1 - abs(action["dial"][0] - 3 - 3 * self.cue) / 4
            )
        observation, info = self._show()
        return observation, reward, self.time == 4, False, info

    def _show(self):
        self.mask = np.arange(4) != self.np_random.integers(2, 4)
        signal = (2 * self.cue - 1) * (self.time == 0)
        observation = {
            "pressure": 1000 + np.array([signal, self.np_random.uniform(-1, 1)]),
            "clock": (self.time + 1, np.array(self.time / 4, np.float32)),
        }
        return observation, {"action_mask": self.mask}


class TensorCounter(atk.TensorEnv):
    """`Counter`, compiled. `sabotage` may change a step's results."""

    observation_space = Counter.observation_space

    def __init__(
        self,
        length=3,
        terminate=True,
        truncate=False,
        show_time=True,
        sabotage=None,
        action_space=TWO,
    ):
        self.action_space = action_space
        self.length, self.terminate, self.truncate = length, terminate, truncate
        self.show_time = show_time
        self.sabotage = sabotage

    def reset(self, batch_size, seed):
        time = tf.zeros((batch_size,))
        return time, time[:, None]

    def step(self, time, action, seed):
        time += 1
        ended = time == self.length
        observation = time[:, None] * float(self.show_time)
        results = time, observation, 1.0, ended & self.terminate, ended & self.truncate
        return self.sabotage(*results) if self.sabotage else results
