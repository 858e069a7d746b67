"""Keras layers for sets of entities, and for conditioning a network."""

from agents_tk.layers.conditioning import FiLM, StrategyConditioning
from agents_tk.layers.entities import AttentionPooling, PointerHead, SetEncoder, TargetAttention

__all__ = [
    "AttentionPooling",
    "FiLM",
    "PointerHead",
    "SetEncoder",
    "StrategyConditioning",
    "TargetAttention",
]
