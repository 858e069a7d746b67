"""The text files that configure TF Serving."""

import contextlib
import json
import logging
import re
import zlib
from collections.abc import Mapping
from pathlib import Path

from google.protobuf.message import DecodeError

from exporters.formats import SAVED_MODEL_FILE
from exporters.formats.staging import locked, staged
from exporters.formats.versions import numbered
from exporters.runtime.graph_session import shape_of
from exporters.runtime.internals import SavedModel
from exporters.runtime.signatures import GREEDY_SIGNATURE

MODELS_FILE = "models.config"
BATCHING_FILE = "batching.config"
_BATCH_ROWS, _REQUEST_ROWS = 1024, 2**20
# The checksum of the batching.config that exports wrote before it had a heading.
_WITHOUT_HEADING = 0xCE170881
_log = logging.getLogger(__name__)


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


def batching_config(batch_size: int | None) -> str:
    """Returns `BatchingParameters` for a policy that was saved with this `batch_size`."""
    if batch_size:
        # The graph takes this size alone, so TF Serving is to pad each batch up to it.
        sizes = [f"max_batch_size {{ value: {batch_size} }}", f"allowed_batch_sizes: {batch_size}"]
    else:
        # TF Serving refuses a request over `max_batch_size`, whether or not it may split it.
        sizes = [
            f"max_batch_size {{ value: {_REQUEST_ROWS} }}",
            "enable_large_batch_splitting { value: true }",
            f"max_execution_batch_size {{ value: {_BATCH_ROWS} }}",
        ]
    fields = [
        *sizes,
        # All parts of a split request must fit in the queue at once, beside other requests.
        f"max_enqueued_batches {{ value: {2 * _REQUEST_ROWS // _BATCH_ROWS} }}",
        # A policy's clients wait on each answer, so no request waits for a batch to fill.
        "batch_timeout_micros { value: 0 }",
        "num_batch_threads { value: 4 }",
    ]
    return _headed("".join(f"{field}\n" for field in fields))


def write_missing(base: Path) -> None:
    """Writes both files for a container that mounts `base` as /models/NAME. Edited ones stay.

    Until it is edited, the batching file follows the newest version, which is the one served.
    """
    # The version is out by now, and the next export tries again.
    with contextlib.suppress(OSError), staged(base) as staging, locked(base):
        name, texts = default_name(base), {}
        sizes = [_batch_size(folder) for folder in list(numbered(base).values())[-2:]] or [None]
        if not (base / MODELS_FILE).exists():
            texts[MODELS_FILE] = models_config(name, f"/models/{name}", {}, False)
        if _is_outdated(base / BATCHING_FILE, batching := batching_config(sizes[-1])):
            texts[BATCHING_FILE] = batching
        for file, text in texts.items():
            (staging / file).write_text(text, encoding="utf-8")
            (staging / file).replace(base / file)
        if sizes[0] != sizes[-1]:
            _log.warning(
                f"`batch_size` has gone from {sizes[0]} to {sizes[-1]}. If TF Serving batches this "
                f"model, restart it with a '{base / BATCHING_FILE}' that suits the new size."
            )


def _batch_size(version: Path) -> int | None:
    with contextlib.suppress(OSError, DecodeError, IndexError):
        graph = SavedModel.FromString((version / SAVED_MODEL_FILE).read_bytes()).meta_graphs[0]
        for tensor in graph.signature_def[GREEDY_SIGNATURE].inputs.values():
            return shape_of(tensor)[0]
    return None


def _headed(body: str) -> str:
    checksum = zlib.crc32(body.encode())
    return f"# Exports keep this file current until you edit it. Checksum: {checksum:08x}\n{body}"


def _is_outdated(path: Path, wanted: str) -> bool:
    """Whether the file is missing, or is as an export left it and no longer right."""
    if path.is_symlink():
        return False
    if not path.exists():
        return True
    text = path.read_text(encoding="utf-8", errors="replace")
    is_ours = text == _headed(text.partition("\n")[2])
    return text != wanted and (is_ours or zlib.crc32(text.encode()) == _WITHOUT_HEADING)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
