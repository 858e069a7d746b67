"""Drawing one episode over time."""

import math
from typing import Any, NamedTuple

import numpy as np

from agents_tk.analysis.episodes import Episode
from exporters.formats.specs import named_leaves

_MOST_LINES, _MOST_PANELS, _MOST_ROWS, _PICTURES = 8, 10, 256, 8
_LINES, _HEAT, _FILM = range(3)


class Panel(NamedTuple):
    """One row of the picture. `values` lead with the steps."""

    title: str
    values: np.ndarray
    kind: int = _LINES


def label(name: str, index: tuple[int, ...] = ()) -> str:
    """Names a leaf, or one of its elements, as the user would."""
    short = name.removeprefix("observation/")
    return (name if short[0].isdigit() else short) + (str(list(index)) if index else "")


def panels(episode: Episode, values: np.ndarray | None) -> list[Panel]:
    """Lays out the observations, the actions, the rewards and any values."""
    found = [
        Panel(label(name), x, _kind(x))
        for part in ("observation", "action")
        for name, x in named_leaves(getattr(episode, part), part)[:_MOST_PANELS]
    ]
    found.append(Panel(f"reward (in all, {episode.reward.sum():.6g})", episode.reward))
    return found if values is None else [*found, Panel("value: what the policy expects", values)]


def size(rows: list[Panel]) -> tuple[float, float]:
    """Returns the width and the height in inches."""
    return 9, 0.5 + 1.35 * len(rows)


def draw(figure: Any, rows: list[Panel]) -> None:
    """Draws the panels above each other, on one axis of steps."""
    column = figure.subplots(len(rows), sharex=True)
    for axes, (title, values, kind) in zip(column, rows, strict=True):
        axes.set_title(title, loc="left", fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        {_LINES: _draw_lines, _HEAT: _draw_heat, _FILM: _draw_film}[kind](axes, values)
    column[-1].set(xlabel="step", xlim=(0, len(rows[-1].values)))


def _kind(values: np.ndarray) -> int:
    if (count := math.prod(values.shape[1:])) <= _MOST_LINES:
        return _LINES
    return _FILM if values.ndim in (3, 4) and count > _MOST_ROWS else _HEAT


def _draw_lines(axes: Any, values: np.ndarray) -> None:
    # Whole numbers often coincide, so each line is narrower than the one that it may cover.
    is_whole = (values == values.astype(float).round()).all()
    widths = np.linspace(1, 1 + 2.5 * is_whole, values[0].size)[::-1] + 0.2
    widths *= min(1, max(0.4, 100 / len(values)))
    for index, width in zip(np.ndindex(values.shape[1:]), widths, strict=True):
        line = values[(slice(None), *index)].astype(float)
        axes.stairs(line, baseline=None, linewidth=width, label=str(list(index)))
    axes.grid(alpha=0.25)
    axes.locator_params("y", integer=is_whole)
    if values[0].size > 1:
        options = {"frameon": False, "fontsize": "small", "ncols": 1 + (values[0].size > 4)}
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), **options)


def _draw_heat(axes: Any, values: np.ndarray) -> None:
    """Each element is shaded from its own lowest value to its highest."""
    rows = values.reshape(len(values), -1).T[:_MOST_ROWS].astype(float)
    rows -= rows.min(axis=1, keepdims=True)
    rows /= np.maximum(rows.max(axis=1, keepdims=True), np.finfo(float).tiny)
    extent = 0, len(values), len(rows) - 0.5, -0.5
    axes.imshow(rows, "Blues", aspect="auto", interpolation="nearest", extent=extent)
    axes.set_ylabel("element")


def _draw_film(axes: Any, images: np.ndarray) -> None:
    if images.ndim == 4:
        images = np.moveaxis(images, 1 + np.argmin(images.shape[1:]), -1)
        is_colour = images.shape[-1] == 3 and images.dtype == np.uint8
        images = images if is_colour else images.mean(axis=-1)
    starts = np.unique(np.arange(_PICTURES) * len(images) // _PICTURES)
    for start, end in zip(starts, [*starts[1:], len(images)], strict=True):
        extent = start, start + 0.95 * (end - start), 0, 1
        axes.imshow(images[start], "gray", aspect="auto", extent=extent)
    axes.set_yticks([])
