"""The text files that configure TF Serving."""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path

from exporters.staging import staged

MODELS_FILE = "models.config"
BATCHING_FILE = "batching.config"
# A policy's clients wait on each answer, so no request waits for a batch to fill.
BATCHING = """\
max_batch_size { value: 1024 }
batch_timeout_micros { value: 0 }
max_enqueued_batches { value: 100 }
num_batch_threads { value: 4 }
"""


def default_name(base: Path) -> str:
    """Names a model after its base folder, in characters that a URL can hold as they are."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", base.resolve().name).strip(".") or "policy"


def models_config(name: str, base_path: str, labels: Mapping[str, int], all_versions: bool) -> str:
    """Returns a `ModelServerConfig` for one model."""
    fields = [
        f"name: {_quoted(name)}",
        f"base_path: {_quoted(base_path)}",
        'model_platform: "tensorflow"',
        f"model_version_policy {{ {'all {}' if all_versions else 'latest { num_versions: 1 }'} }}",
        *(f"version_labels {{ key: {_quoted(key)} value: {n} }}" for key, n in labels.items()),
    ]
    body = "".join(f"    {field}\n" for field in fields)
    return f"model_config_list {{\n  config {{\n{body}  }}\n}}\n"


def write_missing(base: Path) -> None:
    """Writes both files for a container that mounts `base` as /models/NAME. Edited ones stay."""
    name = default_name(base)
    texts = {
        MODELS_FILE: models_config(name, f"/models/{name}", {}, False),
        BATCHING_FILE: BATCHING,
    }
    for file, text in texts.items():
        if not (base / file).exists():
            # The version is out by now, and the next export tries again.
            with contextlib.suppress(OSError), staged(base) as staging:
                (staging / file).write_text(text, encoding="utf-8")
                (staging / file).replace(base / file)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
