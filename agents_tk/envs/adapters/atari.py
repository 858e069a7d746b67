"""Atari games, with the usual preprocessing."""

from typing import Any

import gymnasium

from agents_tk.core.rules import suggestion
from exporters.extras import needing_extra

NAMESPACE = "ALE/"
STACKED_FRAMES = 4
IDLE_FRAMES = 30


def make_atari(
    name: str, frameskip: int = 4, max_episode_steps: int | None = None, **options: Any
) -> gymnasium.Env:
    """Returns a game, such as `"ALE/Pong-v5"`, whose observation is `uint8[4, 84, 84]`.

    That is the last 4 screens in grey, each the brighter of an action's last two frames.
    An episode starts with up to 30 idle frames if the game has a NOOP, and ends when it does.

    Args:
        name: A Gymnasium id from `ale-py`.
        frameskip: The frames that an action lasts.
        max_episode_steps: A limit on an episode's actions, besides the game's own 108,000 frames.
        **options: For `gymnasium.make`, such as `render_mode` or `repeat_action_probability`.
    """
    with needing_extra("atari", name):
        import ale_py
        import cv2  # noqa: F401  (Gymnasium resizes the screens with it.)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    games = [key for key, spec in gymnasium.registry.items() if "ale_py" in str(spec.entry_point)]
    if name not in games:
        raise ValueError(f"Unknown Atari game {name!r}.{suggestion(str(name), games)}")
    env = gymnasium.make(name, frameskip=1, disable_env_checker=True, **options)
    can_idle = env.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"
    env = gymnasium.wrappers.AtariPreprocessing(env, IDLE_FRAMES * can_idle, frameskip)
    if max_episode_steps is not None:
        env = gymnasium.wrappers.TimeLimit(env, max_episode_steps)
    return gymnasium.wrappers.FrameStackObservation(env, STACKED_FRAMES)
