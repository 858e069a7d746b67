"""Filming an episode."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from agents_tk.envs.batches.batch import EnvBatch
from agents_tk.envs.source import EnvSource
from agents_tk.training import baselines
from agents_tk.training.adapter import PolicyAdapter
from exporters.extras import needing_extra
from exporters.formats.staging import replacing
from exporters.runtime.acting import drawing_from

# A GIF is built in memory.
MOST_FRAMES = {".gif": 1000, ".mp4": 100_000}
_DEFAULT_FPS, _FASTEST_GIF = 30, 50


def require_format(out: Path) -> None:
    """Raises unless a film of this name can be written."""
    if out.suffix.lower() not in MOST_FRAMES:
        raise ValueError(f"The video's name must end in .gif or .mp4. Received: '{out}'")
    with needing_extra("video"):
        for package in ("PIL", "imageio_ffmpeg"):
            importlib.import_module(package)


def record(
    policy: Any, make_env: Callable[[], Any], out: Path, seed: int, greedy: bool, most: int | None
) -> None:
    """Films one episode, or its first `most` steps."""
    # Frames need no screen or speaker, and SDL complains where it finds none.
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(driver, "dummy")
    with EnvSource(make_env) as source, replacing(out) as scratch:
        env, suffix = source.env, out.suffix.lower()
        is_single = isinstance(env, gymnasium.Env)
        if not (is_single and "rgb_array" in env.metadata.get("render_modes", ())):
            raise ValueError(
                f"{source.name} cannot be filmed. That takes one `gymnasium.Env` with "
                '"rgb_array" in `metadata["render_modes"]`.'
            )
        # A user's function takes no arguments, and envs read this only as they draw.
        env.unwrapped.render_mode = "rgb_array"
        steps = min(most or MOST_FRAMES[suffix], MOST_FRAMES[suffix])
        write = _write_gif if suffix == ".gif" else _write_mp4
        fps = env.metadata.get("render_fps") or _DEFAULT_FPS
        entrant, envs = (
            PolicyAdapter(baselines.for_env(policy, source, seed), source),
            source.batch(1),
        )
        with entrant.playing(envs), drawing_from(seed):
            write(_frames(entrant, envs, env, seed, greedy, steps), scratch, fps)


def _frames(
    policy: PolicyAdapter, envs: EnvBatch, env: Any, seed: int, greedy: bool, steps: int
) -> Iterator[Any]:
    step, state = envs.reset(seed), None
    for _ in range(steps):
        yield np.ascontiguousarray(env.render(), np.uint8)
        mask = step.action_mask if envs.spec.action_mask else None
        action, state = policy.act(step.observation, state, mask, greedy)
        outcome = envs.step(action)
        if outcome.terminated[0] or outcome.truncated[0]:
            return
        step = outcome.following_step


def _write_gif(frames: Iterator[np.ndarray], path: Path, fps: float) -> None:
    from PIL import Image

    images = map(Image.fromarray, frames)
    duration = 1000 / min(fps, _FASTEST_GIF)
    next(images).save(path, save_all=True, append_images=images, duration=duration, loop=0)


def _write_mp4(frames: Iterator[np.ndarray], path: Path, fps: float) -> None:
    import imageio_ffmpeg

    first = next(frames)
    size = first.shape[1], first.shape[0]
    options = {"fps": fps, "macro_block_size": 2, "ffmpeg_log_level": "error"}
    # A whole path, so that FFmpeg takes no part of the name for a flag or a protocol.
    with contextlib.closing(imageio_ffmpeg.write_frames(path.absolute(), size, **options)) as film:
        film.send(None)
        film.send(first)
        for frame in frames:
            film.send(frame)
