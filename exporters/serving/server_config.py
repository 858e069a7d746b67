"""The text files that an export leaves for TF Serving."""

import contextlib
import logging
import zlib
from pathlib import Path

from google.protobuf.message import DecodeError

from exporters.formats import SAVED_MODEL_FILE, models_config
from exporters.formats.models_config import MODELS_FILE
from exporters.formats.staging import locked, staged
from exporters.formats.versions import numbered
from exporters.runtime.graph_session import shape_of
from exporters.runtime.interface import GREEDY_SIGNATURE
from exporters.runtime.internals import SavedModel

METRICS_PATH = "/monitoring/prometheus/metrics"
MONITORING_FILE = "monitoring.config"
MONITORING = f'prometheus_config {{\n  enable: true\n  path: "{METRICS_PATH}"\n}}\n'
BATCHING_FILE = "batching.config"
_BATCH_ROWS, _REQUEST_ROWS = 1024, 2**20
# The checksum of the batching.config that exports wrote before it had a heading.
_WITHOUT_HEADING = 0xCE170881
_log = logging.getLogger(__name__)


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
    """Writes the files for a container that mounts `base` as /models/NAME. Edited ones stay.

    Until it is edited, the batching file follows the live version.
    """
    # The version is out by now, and the next export tries again.
    with contextlib.suppress(OSError), staged(base) as staging, locked(base):
        texts = {} if (base / MONITORING_FILE).exists() else {MONITORING_FILE: MONITORING}
        sizes = [_batch_size(folder) for folder in list(numbered(base).values())[-2:]] or [None]
        if not (base / MODELS_FILE).exists():
            texts[MODELS_FILE] = models_config.for_container(base)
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
