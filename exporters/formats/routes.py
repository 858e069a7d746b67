"""How a URL's path names a model, and perhaps one version of it."""

import re
import urllib.parse
from typing import Any

MODEL_PATH = r"/(?P<name>[^/:]+)(?i:/versions/(?P<version>[0-9]+)|/labels/(?P<label>[^/:]+))?"
# Among a client's shares, the version that no label has to name.
LIVE = "live"


def model_spec(path: re.Match[str]) -> dict[str, Any]:
    """Reads a match of `MODEL_PATH` as the fields of a `ModelSpec`."""
    spec: dict[str, Any] = {"name": urllib.parse.unquote(path["name"])}
    if path["version"]:
        spec["version"] = {"value": int(path["version"])}
    if path["label"]:
        spec["version_label"] = urllib.parse.unquote(path["label"])
    return spec


def label_model(name: str, label: str) -> str:
    """Returns the model that serves a label.

    TF Serving gives a plain request the highest version that it has loaded. So with one of its
    own labels, a canary would be live too.
    """
    return f"{name}-{label}"
