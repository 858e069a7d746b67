"""Layers over `[B, N, F]` entities, of which `[B, N]` flags say which are present.

No answer depends on the order of the entities, or on what the absent ones hold.
"""

import math
from typing import Any

import keras
from keras import ops

from agents_tk.core.deferred import KERAS_PACKAGE
from agents_tk.core.rules import COUNT
from agents_tk.core.types import Tensor

ABSENT_LOGIT = -1e9
_register = keras.saving.register_keras_serializable(KERAS_PACKAGE)


class OverEntities(keras.layers.Layer):
    """What these layers share. Each of `sizes` is an attribute, and part of the config."""

    # Statistics for each place would make the order matter, and turn flags into other numbers.
    raw_arguments = ("entities", "present")

    def __init__(self, sizes: dict[str, int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._size_names = tuple(sizes)
        for name, size in sizes.items():
            setattr(self, name, COUNT.check(name, size))
        if sizes["units"] % sizes.get("heads", 1):
            raise ValueError(f"`units` must be a multiple of `heads`. Received: {sizes}")

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {name: getattr(self, name) for name in self._size_names}

    def _attention(self) -> keras.Layer:
        return keras.layers.MultiHeadAttention(
            self.heads, self.units // self.heads, output_shape=self.units
        )


@_register
class SetEncoder(OverEntities):
    """`layer(entities, present)` gives `[B, N, units]`, through pre-norm transformer blocks."""

    def __init__(self, units: int = 64, heads: int = 4, blocks: int = 1, **kwargs: Any) -> None:
        super().__init__({"units": units, "heads": heads, "blocks": blocks}, **kwargs)
        self.embedding = keras.layers.Dense(self.units)
        self.attentions = [self._attention() for _ in range(self.blocks)]
        self.widenings = [keras.layers.Dense(2 * self.units, "relu") for _ in range(self.blocks)]
        self.narrowings = [keras.layers.Dense(self.units) for _ in range(self.blocks)]
        self.norms = [keras.layers.LayerNormalization() for _ in range(2 * self.blocks + 1)]

    def build(self, entities_shape: Any) -> None:
        shape = (*entities_shape[:-1], self.units)
        self.embedding.build(entities_shape)
        for layer in (*self.widenings, *self.norms):
            layer.build(shape)
        for attention, narrowing in zip(self.attentions, self.narrowings, strict=True):
            attention.build(shape, shape)
            narrowing.build((*shape[:-1], 2 * self.units))

    def call(self, entities: Tensor, present: Tensor) -> Tensor:
        rows, flags = (
            self.embedding(_cleared(entities, present)),
            ops.cast(present, "bool")[:, None],
        )
        for index, attention in enumerate(self.attentions):
            normal = self.norms[2 * index](rows)
            rows += attention(normal, normal, attention_mask=flags)
            rows += self.narrowings[index](self.widenings[index](self.norms[2 * index + 1](rows)))
        return _cleared(self.norms[-1](rows), present)


@_register
class TargetAttention(OverEntities):
    """`layer(query, entities, present)` gives `[B, units]`: what a `[B, Q]` query finds."""

    def __init__(self, units: int = 64, heads: int = 4, **kwargs: Any) -> None:
        super().__init__({"units": units, "heads": heads}, **kwargs)
        self.attention = self._attention()

    def build(self, query_shape: Any, entities_shape: Any) -> None:
        self.attention.build((query_shape[0], 1, query_shape[1]), entities_shape)

    def call(self, query: Tensor, entities: Tensor, present: Tensor) -> Tensor:
        flags = ops.cast(present, "bool")[:, None]
        return self.attention(query[:, None], _cleared(entities, present), attention_mask=flags)[
            :, 0
        ]


@_register
class AttentionPooling(OverEntities):
    """`layer(entities, present)` gives `[B, units]`: what one learned query finds."""

    def __init__(self, units: int = 64, heads: int = 4, **kwargs: Any) -> None:
        super().__init__({"units": units, "heads": heads}, **kwargs)
        self.attention = TargetAttention(self.units, self.heads)

    def build(self, entities_shape: Any) -> None:
        self.query = self.add_weight((1, self.units), name="query")
        self.attention.build((entities_shape[0], self.units), entities_shape)

    def call(self, entities: Tensor, present: Tensor) -> Tensor:
        return self.attention(ops.zeros_like(entities[:, 0, :1]) + self.query, entities, present)


@_register
class PointerHead(OverEntities):
    """`layer(query, entities, present)` gives a logit for each entity, and -1e9 if it is absent."""

    def __init__(self, units: int = 64, **kwargs: Any) -> None:
        super().__init__({"units": units}, **kwargs)
        self.queries, self.keys = (keras.layers.Dense(self.units) for _ in range(2))

    def build(self, query_shape: Any, entities_shape: Any) -> None:
        self.queries.build(query_shape)
        self.keys.build(entities_shape)

    def call(self, query: Tensor, entities: Tensor, present: Tensor) -> Tensor:
        products = ops.sum(
            self.queries(query)[:, None] * self.keys(_cleared(entities, present)), -1
        )
        logits = ops.cast(products, "float32") / math.sqrt(self.units)
        return ops.where(ops.cast(present, "bool"), logits, ABSENT_LOGIT)


def _cleared(entities: Tensor, present: Tensor) -> Tensor:
    return ops.where(ops.cast(present, "bool")[..., None], entities, ops.zeros_like(entities))
