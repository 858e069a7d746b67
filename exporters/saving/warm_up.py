"""The requests that TF Serving runs on a new version, so that no client waits for its first run."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import tensorflow as tf

from exporters.formats.manifest import EXTRA_ASSETS
from exporters.runtime.interface import (
    GREEDY_SIGNATURE,
    GREEDY_WITH_INFO,
    SAMPLE_SIGNATURE,
    SAMPLE_WITH_INFO,
    Arrays,
    Model,
)

WARM_UP_FILE = Path(EXTRA_ASSETS, "tf_serving_warmup_requests")
_ACTING = GREEDY_SIGNATURE, SAMPLE_SIGNATURE, GREEDY_WITH_INFO, SAMPLE_WITH_INFO


def write(folder: Path, inputs: Arrays, batch_size: int | None, names: Collection[str]) -> None:
    """Writes a request for each of the named signatures that clients act by, if there are rows."""
    # Imported here, so that a host that only loads policies needs TensorFlow alone.
    from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

    (folder / WARM_UP_FILE).parent.mkdir(exist_ok=True)
    count = len(next(iter(inputs.values())))
    with tf.io.TFRecordWriter(str(folder / WARM_UP_FILE)) as writer:
        for signature in (name for name in _ACTING if count and name in names):
            log = PredictionLog()
            request = log.predict_log.request
            request.model_spec.signature_name = signature
            for name, rows in inputs.items():
                batch = rows[np.arange(batch_size or 1) % count]
                request.inputs[name].CopyFrom(tf.make_tensor_proto(batch))
            writer.write(log.SerializeToString())


def replay(folder: Path, model: Model) -> None:
    """Runs a folder's requests, if it has any."""
    from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

    if (folder / WARM_UP_FILE).exists():
        for record in tf.data.TFRecordDataset(str(folder / WARM_UP_FILE)).as_numpy_iterator():
            if (log := PredictionLog.FromString(record)).HasField("predict_log"):
                request = log.predict_log.request
                inputs = {name: tf.make_ndarray(proto) for name, proto in request.inputs.items()}
                model.call(request.model_spec.signature_name or GREEDY_SIGNATURE, inputs)
