"""How a URL's path names a model, and perhaps one version of it."""

import re
import urllib.parse

from tensorflow_serving.apis.model_pb2 import ModelSpec

MODEL_PATH = r"/(?P<name>[^/:]+)(?i:/versions/(?P<version>[0-9]+)|/labels/(?P<label>[^/:]+))?"


def model_spec(path: re.Match[str]) -> ModelSpec:
    """Reads a match of `MODEL_PATH`."""
    spec = ModelSpec(name=urllib.parse.unquote(path["name"]))
    if path["version"]:
        spec.version.value = int(path["version"])
    if path["label"]:
        spec.version_label = urllib.parse.unquote(path["label"])
    return spec
