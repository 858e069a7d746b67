"""Lets a simulator train through an agents-tk trainer. It needs only NumPy."""

from agents_tk_client.client import Client, Result
from agents_tk_client.episodes import EpisodeBuffer
from agents_tk_client.launcher import Trainer
from agents_tk_client.policy import Decision

__all__ = ["Client", "Decision", "EpisodeBuffer", "Result", "Trainer"]
