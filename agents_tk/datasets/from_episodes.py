"""From recordings and Minari's datasets to steps."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agents_tk.core import host
from agents_tk.core.specs import EnvSpec, require_match
from agents_tk.core.tensors import map_nest
from agents_tk.datasets.columns import MINARI
from agents_tk.datasets.dataset import Dataset, Steps, leaves
from agents_tk.datasets.origins import Origins
from agents_tk.recordings import checks
from agents_tk.recordings.demonstrations import load_minari
from agents_tk.recordings.episodes import Episode, load_recording
from exporters.formats.arrays import LARGEST_FLOAT, MASK_KEY, RowError


def read_episodes(given: Sequence[Any], name: str) -> Dataset:
    """Does the work of `read_dataset`, for whole episodes."""
    specs, episodes, ends = [], [], []
    for source in given:
        spec, found = load_recording(source) if isinstance(source, Path) else _from_minari(source)
        specs.append(spec)
        require_match(specs[0], spec)
        for index, episode in enumerate(found):
            try:
                episodes.append(_checked(episode, spec))
            except ValueError as error:
                step = f", step {error.row}" if isinstance(error, RowError) else ""
                raise ValueError(f"Episode {index} of '{source}'{step}: {error}") from None
        ends.append(sum(len(episode[2]) for episode in episodes))
    if not episodes:
        raise ValueError(f"{name} holds no episode.")
    lengths = np.array([len(episode[2]) for episode in episodes])
    # Each episode's last observation comes after all the steps.
    seen = map_nest(
        lambda *parts: np.concatenate([*(x[:-1] for x in parts), *(x[-1:] for x in parts)]),
        *(episode[0] for episode in episodes),
    )
    action, reward, terminated = map_nest(lambda *x: np.concatenate(x), *(x[1:] for x in episodes))
    first, following = np.zeros(count := len(reward), bool), np.arange(1, count + 1)
    first[lengths.cumsum() - lengths] = True
    following[lengths.cumsum() - 1] = count + np.arange(len(lengths))
    steps = Steps._make((*seen, action, reward, None, first, terminated, following))
    origins = Origins.of(specs[0], seen[0], action, np.diff(ends, prepend=0).tolist())
    return Dataset(specs[0], name, {}, steps, np.arange(count), origins)


def _from_minari(source: Any) -> tuple[EnvSpec, Any]:
    data = load_minari(source.removeprefix(MINARI)) if isinstance(source, str) else source
    is_masked = any(
        MASK_KEY in (x.infos or {}) for x in data.iterate_episodes(data.episode_indices[:1])
    )
    spec = EnvSpec.from_spaces(data.observation_space, data.action_space, is_masked)
    row_bytes = sum(x.dtype.itemsize * int(np.prod(x.shape)) for x in leaves(spec.observation))
    if (needed := 2 * data.total_steps * row_bytes) > (free := host.free_host_bytes()):
        raise ValueError(
            f"The dataset's {data.total_steps:,} steps need {needed / 1e9:,.1f} GB of memory, and "
            f"{free / 1e9:,.1f} GB is free. Give a part of it, as from `minari.split_dataset`."
        )
    episodes = (
        {"action_masks": (x.infos or {}).get(MASK_KEY)} | vars(x) for x in data.iterate_episodes()
    )
    return spec, episodes


def _checked(episode: Episode, spec: EnvSpec) -> tuple[Any, ...]:
    steps = checks.checked_steps(spec, episode["observations"], episode.get("action_masks"))
    actions = checks.checked_actions(spec, episode["actions"])
    reward, ends = np.asarray(episode["rewards"], float), np.asarray(episode["terminations"], bool)
    if not len(steps.first) - 1 == checks.count_rows(actions) == len(reward) == len(ends):
        raise ValueError("It must have a reward for each action, and one more observation.")
    if (is_bad := ~(np.abs(reward) < LARGEST_FLOAT)).any():
        raise RowError(f"The reward is {reward[is_bad][0]}.", int(is_bad.argmax()))
    return tuple(steps[:2]), actions, reward, ends
