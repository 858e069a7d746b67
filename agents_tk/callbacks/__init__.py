"""Keras callbacks for what only an agent can do."""

from agents_tk.callbacks.checkpoint import Checkpoint
from agents_tk.callbacks.export_policy import ExportPolicy
from agents_tk.callbacks.phases import Phase, Phases
from agents_tk.callbacks.stopping import TargetReturn, TimeBudget
from agents_tk.collectors.selfplay.matchmaking import SelfPlay

__all__ = [
    "Checkpoint",
    "ExportPolicy",
    "Phase",
    "Phases",
    "SelfPlay",
    "TargetReturn",
    "TimeBudget",
]
