"""Save policies as SavedModels, and act from them. Needs only TensorFlow."""

from exporters.loader import load_policy
from exporters.saver import export_policy
from exporters.specs import ArraySpec, PolicySpec

__all__ = ["ArraySpec", "PolicySpec", "export_policy", "load_policy"]
