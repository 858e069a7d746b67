"""Keras callbacks for what only an agent can do."""

from agents_tk.callbacks.export_policy import ExportPolicy

__all__ = ["ExportPolicy"]
