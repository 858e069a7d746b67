"""`models.config`, which tells a server its models. It is the user's to edit."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from exporters.formats.routes import label_model
from exporters.formats.staging import remove_scratch, replacing
from exporters.formats.versioned import DAMAGE, reading
from exporters.formats.versions import LABELS, label_copies

MODELS_FILE = "models.config"
# With the one before the live one, episodes can finish after a promotion, and a rollback is quick.
_NEWEST = "latest { num_versions: 2 }"
_MARK = "  # Kept by `agents-tk label`."
_LARGEST_FILE = 2**20
_WAY_OUT = "Mend it, as plain UTF-8, or delete it and the next change writes a new one."


def default_name(base: Path) -> str:
    """Names a model after its base folder, in characters that a URL can hold as they are."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", base.resolve().name).strip(".") or "policy"


def text_for(
    name: str,
    base_path: str,
    labels: Iterable[str],
    own_labels: Mapping[str, int] | None = None,
    all_versions: bool = False,
) -> str:
    """Returns the config of a base and its `labels`. `own_labels` are TF Serving's kind."""
    fields = _fields(name, base_path, "all {}" if all_versions else _NEWEST)
    for label, number in (own_labels or {}).items():
        fields.append(f"version_labels {{ key: {_quoted(label)} value: {number} }}")
    body = "".join(f"    {field}\n" for field in fields)
    others = "".join(_label_line(name, base_path, label) for label in labels)
    return f"model_config_list {{\n  config {{\n{body}  }}\n{others}}}\n"


def for_container(base: Path) -> str:
    """Returns the config for a container that mounts `base` as /models/NAME."""
    return text_for(name := default_name(base), f"/models/{name}", label_copies(base))


def parse(text: str) -> Any:
    """Returns a `ModelServerConfig`, or raises if TF Serving would refuse it."""
    config = text_format.Parse(text, ModelServerConfig())
    names = [model.name for model in config.model_config_list.config]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"it must name each model once, and names {names or 'none'}")
    for model in config.model_config_list.config:
        if not (model.name and model.base_path and (model.model_platform or model.model_type)):
            raise ValueError("each model needs a `name`, a `base_path` and a `model_platform`")
    return config


class ConfigFile:
    """A config that lies in a base folder. One that is missing is as it would be written.

    Attributes:
        config: Its `ModelServerConfig`.
        own: The entry of this base, or None if there is no telling which that is.
    """

    def __init__(self, path: Path) -> None:
        self.path, base = path, path.parent
        with reading(path, _WAY_OUT, (*DAMAGE, text_format.ParseError)):
            if path.exists() and path.stat().st_size > _LARGEST_FILE:
                raise ValueError(f"it has over {_LARGEST_FILE} bytes")
            self._text = path.read_bytes().decode() if path.exists() else for_container(base)
            self.config = parse(self._text)
        models = self.config.model_config_list.config
        models = [x for x in models if Path(x.base_path).parent.name != LABELS] or models
        names = {base.resolve().name, default_name(base)}
        if len(models) > 1:
            models = [x for x in models if {x.name, Path(x.base_path).name} & names]
        self.own = models[0] if len(models) == 1 else None

    @property
    def pinned(self) -> list[int]:
        """The only versions that a server is to load, if the user has listed any."""
        return list(self.own.model_version_policy.specific.versions) if self.own else []

    @property
    def own_labels(self) -> dict[str, int]:
        """Those of TF Serving's kind, which the user has written."""
        return dict(self.own.version_labels) if self.own else {}

    def text_with(self, labels: Iterable[str]) -> str:
        """Returns the text with a model for just these labels, and all else as it is."""
        lines = [x for x in self._text.splitlines(True) if not x.rstrip().endswith(_MARK)]
        text = "".join(lines)
        if not (labels := list(labels)):
            return text
        if self.own is None:
            raise ValueError(
                f"'{self.path}' has several models, and a label needs to know which is this base. "
                f"Name that one {default_name(self.path.parent)!r}."
            )
        taken = {
            model.name: Path(model.base_path) for model in self.config.model_config_list.config
        }
        for label in labels:
            other = taken.get(name := label_model(self.own.name, label))
            if other and other.parts[-2:] != (LABELS, label):
                raise ValueError(f"'{self.path}' has another model {name!r}. Choose another label.")
        with reading(self.path, _WAY_OUT, (*DAMAGE, text_format.ParseError)):
            # A formatter may have taken the marks away.
            unmarked = {model.name for model in parse(text).model_config_list.config}
            labels = [x for x in labels if label_model(self.own.name, x) not in unmarked]
            added = "".join(_label_line(self.own.name, self.own.base_path, x) for x in labels)
            code = re.sub(r'"(?:\\.|[^"\\\n])*"|#.*', lambda x: " " * len(x[0]), text)
            head, tail = text[: (end := max(map(code.rfind, "}>")))].rstrip(" "), text[end:]
            parse(text := head + "\n" * (not head.endswith("\n")) + added + tail)
        return text

    def write(self, text: str) -> None:
        """Replaces the file, if that changes it."""
        if text != self._text or not self.path.exists():
            remove_scratch(target := self.path.resolve())
            with replacing(target) as scratch:
                scratch.write_bytes(text.encode())
            self._text = text


def _fields(name: str, base_path: str, policy: str) -> list[str]:
    return [
        f"name: {_quoted(name)}",
        f"base_path: {_quoted(base_path)}",
        'model_platform: "tensorflow"',
        f"model_version_policy {{ {policy} }}",
    ]


def _label_line(name: str, base_path: str, label: str) -> str:
    path = f"{base_path.rstrip('/')}/{LABELS}/{label}"
    return f"  config {{ {' '.join(_fields(label_model(name, label), path, _NEWEST))} }}{_MARK}\n"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
