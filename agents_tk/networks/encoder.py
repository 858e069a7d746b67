"""The default encoder, which turns any observation into one vector."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from agents_tk.core.specs import EnvSpec
from agents_tk.core.tensors import flatten_rows
from agents_tk.core.types import Nest, Tensor
from agents_tk.networks.images import convolutional_network, find_layout
from agents_tk.networks.layer_maker import LayerMaker
from agents_tk.networks.normalization import Pixels
from exporters.formats.specs import ArraySpec, named_leaves


def wants_statistics(spec: ArraySpec, image_layout: str, own_encoder: bool) -> bool:
    """Whether a leaf is standardised. A user's network gets integers as they are."""
    is_float = spec.dtype.kind == "f"
    is_flag = not is_float and spec.minimum.min() >= 0 and spec.maximum.max() <= 1
    if spec.categorical or is_flag or holds_pixels(spec, image_layout):
        return False
    return is_float or not own_encoder


def holds_pixels(spec: ArraySpec, image_layout: str) -> bool:
    """Pixels are scaled by their bounds. An image with wider bounds is standardised instead."""
    return (
        spec.minimum.min() >= -128
        and spec.maximum.max() <= 255
        and find_layout(spec, image_layout) is not None
    )


def pixels_to_stretch(spec: ArraySpec, image_layout: str) -> Pixels | None:
    """Describes an image that may use only a part of its bounds, as a grid of small codes does."""
    layout = find_layout(spec, image_layout)
    if not (layout and holds_pixels(spec, image_layout)):
        return None
    sides = layout.height_axis, layout.height_axis + 1
    low, high = (np.broadcast_to(np.float32(x), spec.shape) for x in (spec.minimum, spec.maximum))
    low, high = low.min(sides, keepdims=True), high.max(sides, keepdims=True)
    if spec.dtype.kind != "f" and (high - low).max() <= 1:  # Flags use all of theirs.
        return None
    return Pixels(low, np.where(high > low, high, low + 1))


def scale_pixels(spec: ArraySpec, pixels: Tensor) -> Tensor:
    """Maps float32 pixels from their bounds to 0 and 1."""
    low, high = spec.minimum.astype(np.float32), spec.maximum.astype(np.float32)
    return (pixels - low) / np.where(high > low, high - low, np.float32(1))


class DefaultEncoder(keras.layers.Layer):
    """Joins one-hot categories, the features of images, and everything else flattened.

    With several `frames`, it takes the stacks of a `FrameStacker`. With `by_pixel`, images come
    standardised.
    """

    def __init__(
        self,
        spec: EnvSpec,
        image_layout: str,
        maker: LayerMaker,
        frames: int = 1,
        by_pixel: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.spec = spec
        self.image_layout, self.frames, self.by_pixel = image_layout, frames, by_pixel
        layouts = [find_layout(leaf, image_layout) for leaf in tf.nest.flatten(spec.observation)]
        self.image_networks = [convolutional_network(one, maker) for one in layouts if one]

    def build(self, _: Any) -> None:
        """The image networks build themselves on the first call."""

    def call(self, observation: Nest) -> Tensor:
        networks = iter(self.image_networks)
        parts = []
        specs = tf.nest.flatten(self.spec.observation)
        for spec, value in zip(specs, tf.nest.flatten(observation), strict=True):
            if spec.categorical:
                parts.append(_one_hot(spec, value, self.frames))
            elif layout := find_layout(spec, self.image_layout):
                pixels = tf.cast(value, tf.float32)
                if holds_pixels(spec, self.image_layout) and not self.by_pixel:
                    pixels = scale_pixels(spec, pixels)
                layout = layout.stacked(self.frames) if self.frames > 1 else layout
                parts.append(next(networks)(layout.to_channels_last(pixels)))
            else:
                parts.append(flatten_rows(value))
        return tf.concat([tf.cast(part, tf.float32) for part in parts], axis=1)


def _one_hot(spec: ArraySpec, value: Tensor, frames: int) -> Tensor:
    """Compares each element with each of its own categories, so unequal counts need no padding."""
    low, high = (
        np.broadcast_to(b, spec.shape).ravel().tolist() for b in (spec.minimum, spec.maximum)
    )
    categories = [np.arange(start, end + 1) for start, end in zip(low, high, strict=True)]
    if spec.categories:  # One that is not known has no column, whose weights nothing would train.
        categories = [values[: len(spec.categories)] for values in categories]
    categories *= frames
    elements = flatten_rows(tf.cast(value, tf.int64))
    if len(categories) > 1:
        owners = np.repeat(np.arange(len(categories)), [len(values) for values in categories])
        elements = tf.gather(elements, owners, axis=1)
    return tf.equal(elements, np.concatenate(categories))


def image_notes(encoder: keras.Layer | None, observation: Nest) -> list[str]:
    """Says how the default encoder reads each image of an observation's spec."""
    if not isinstance(encoder, DefaultEncoder):
        return []
    return [
        f"`{name}` {leaf.shape} is read as a {layout}; `image_layout` overrides this."
        for name, leaf in named_leaves(observation, "observation")
        if (layout := find_layout(leaf, encoder.image_layout))
    ]
